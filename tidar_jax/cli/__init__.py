"""The `tidar` command: argument parsing and printing, nothing else."""
