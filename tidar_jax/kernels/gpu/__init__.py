"""Kernels for an H100, in Pallas's Mosaic GPU. Each has a reference implementation in plain JAX."""
