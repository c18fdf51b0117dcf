"""Benchmarks. Timings are only comparable within one run, so the variants are interleaved."""
