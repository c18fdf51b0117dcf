"""The transformer. Layouts drive it, so it has no code for decoding modes, and it does no I/O."""
