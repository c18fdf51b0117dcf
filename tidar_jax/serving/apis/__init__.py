"""The HTTP APIs. Each is a translation to and from one inner request and reply.

    JSON ─ CallBody ─ Call ─ the engine's requests ─ chunks ─ Answer ─ JSON or events

`endpoints` lists them. Nothing here needs an HTTP library, since batch files use them too.
"""
