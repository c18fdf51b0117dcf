"""Measurements. Only ratios within one run mean anything, so variants take turns."""
