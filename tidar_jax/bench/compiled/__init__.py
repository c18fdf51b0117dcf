"""`tidar check --compile-for`: what a decode step would cost on a GPU that is not here.

card.py      makes XLA compile for the card
steps.py     the engine's programs for a model, from its shapes alone
hlo.py       counts the bytes, kernels and waits of an optimised program
report.py    compares those with the least that each step needs
"""
