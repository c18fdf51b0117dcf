"""Decides which requests draft and how much, from acceptance rates and measured costs."""
