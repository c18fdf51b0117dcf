"""A run's folder: its metrics, its provenance, and how it resumes."""
