"""`tidar teach`: the drafter recipe with automatic settings and a time limit."""
