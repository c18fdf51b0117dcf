"""Reads and writes drafter files, and matches drafters to models."""
