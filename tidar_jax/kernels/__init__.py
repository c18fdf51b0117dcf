"""Device-specific fast paths, each behind the signature of its plain JAX twin."""
