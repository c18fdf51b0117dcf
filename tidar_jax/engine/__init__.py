"""`load`, `decode` and `Engine`. A request goes through these modules, in this order:

decode        the functions that users call
prepare       checks the options, tokenizes the prompt and compiles any grammar
request       what was asked for, and its state: waiting, running or finished
engine        keeps the requests, and turns each step's tokens into chunks of their replies
stepper       takes one step, through the next three parts
scheduling/   decides which requests have rows and cache memory, in plain Python
planning/     decides which requests draft, and how many drafts are verified
running/      holds the state on the device, and launches the programs of `tidar_jax.decoding`
prompt_cache/ keeps shared prefixes on a disk, if it is asked to
reply         detokenizes, and finds stop strings, reasoning and tool calls
"""
