"""The signature of a thinking block, which clients send back with it.

Where a request asks for the thinking to be omitted, the signature carries it, so that the model
reads it again in the next turn. It is not secret and proves nothing: a caller may write any
reasoning into its own chat anyway.
"""

import base64

PREFIX = "tidar1."
"""Clients keep their chats on disk, so it has the format's version."""


def signature_of(omitted_reasoning: str) -> str:
    return PREFIX + base64.b64encode(omitted_reasoning.encode()).decode()


def reasoning_in(signature: str) -> str:
    """Another server's signature holds none. Raises a `ValueError` if one of ours is damaged."""
    if not signature.startswith(PREFIX):
        return ""
    return base64.b64decode(signature.removeprefix(PREFIX), validate=True).decode()
