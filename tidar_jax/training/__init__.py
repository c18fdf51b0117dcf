"""Training: both recipes, through one loop and one sharded step."""
