"""Constrained decoding: the tokens that a grammar allows next, and the drafts that it forces."""
