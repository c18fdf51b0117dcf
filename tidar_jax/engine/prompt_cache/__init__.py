"""The prompt cache: a folder that keeps the KV cache's shared prefixes across restarts.

What it stores is a unit: one page of a cache group, or one saved recurrent state. A unit is saved
when its group publishes it. Before a request is admitted, the units that its prefix lacks are
loaded and published, and the scheduler then shares them like any others.

folder      the files: their format, their modes and their total size
identity    a digest of everything that decides a unit's bits
cache       the options, and the name of a caller's unit
prefixes    joins the next two for one engine
loader      reads units on other threads, while their request waits
saver       writes units on another thread
"""
