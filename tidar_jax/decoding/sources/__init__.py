"""Sources of drafts that run on the device. `source.py` defines their interface."""
