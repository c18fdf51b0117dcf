"""Which requests are in a step, and which pages of the cache they hold. Plain Python."""
