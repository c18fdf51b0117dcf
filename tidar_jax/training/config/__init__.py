"""The training config: its schema, and loading it from YAML files and flags."""
