"""`load`: puts a stored model on the device, on the fastest path that fits it."""
