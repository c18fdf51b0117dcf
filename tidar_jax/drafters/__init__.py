"""The built-in kinds of drafter, and the trained drafters that ship with the package.

`model/drafter.py` defines the interface that each kind implements.

    joint.py        TiDAR's masks, trained together with the backbone
    adapters.py     masks with low-rank adapters, on a frozen backbone
    pointer.py      an MLP over several layers' states, which also copies, by copying.py
    dflash.py       a small separate transformer that reads the backbone's hidden states
    dspark.py       the same with a previous-token head and a confidence head; it can be trained
    mtp.py          the multi-token prediction head of a checkpoint, with a store in last_states.py
    lookup.py       no weights: prompt lookup alone

`masks.py` has what the first two share, and `descriptions.py` stores any kind's settings.
"""
