"""What tidar-jax keeps on the disk, for `tidar models`. It starts at once, without JAX.

items        what an item is, its size, and how it is deleted
inventory    lists the items, and removes one by its name
downloads    the models in Hugging Face's cache
teaching     taught drafters, and their teaching runs
"""
