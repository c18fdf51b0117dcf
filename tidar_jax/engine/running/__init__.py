"""Launches steps on the device, and reads their results."""
