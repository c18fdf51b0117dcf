"""The parts that layers are made of. Each kind has one file, and `part.py` has their interface."""
