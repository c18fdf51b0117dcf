"""One transformer, driven by layouts. It knows nothing of modes and does no I/O."""
