"""Compiles a JSON schema to a grammar, and validates what a grammar cannot enforce.

    schema ─ normal_form ─┬─ values ─ grammar ─→ Lark, which constrains decoding
                          └─ validation       ─→ a check of the finished reply

We use llguidance's schema compiler only for numeric ranges, because it fixes the order of keys,
rejects what it cannot fully enforce, and mishandles escapes in strings that have a pattern.
"""
