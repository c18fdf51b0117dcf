"""The checkpoints that `tidar train` writes."""
