"""Device-specific fast paths, each with a reference implementation in plain JAX."""
