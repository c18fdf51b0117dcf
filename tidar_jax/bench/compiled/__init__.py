"""`tidar check --compile-for`: what a decode step would cost on a GPU that is not here.

card.py                  makes XLA compile for the card
shapes.py                the sizes of some published models
steps.py                 the engine's programs for a model, from its shapes alone
needs.py                 the least that each of them must read
hlo.py                   counts the bytes, kernels and waits of an optimised program
report.py                compares those with the least
training.py              the same for the training steps, on eight cards
training_collectives.py  counts what those cards send each other
"""
