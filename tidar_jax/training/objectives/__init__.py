"""The training objectives: the targets of the mask tokens, and the loss terms."""
