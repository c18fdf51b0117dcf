"""`load`: puts a stored model on the device, with the fastest compute path that supports it."""
