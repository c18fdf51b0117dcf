"""Ways to put work through the engine from outside Python."""
