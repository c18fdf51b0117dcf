"""Batch files and the HTTP server: the ways to use the engine from outside Python."""
