"""Training data: from users' files to batches."""
