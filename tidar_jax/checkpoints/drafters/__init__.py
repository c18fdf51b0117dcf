"""Drafter files, and which drafter goes with which model."""
