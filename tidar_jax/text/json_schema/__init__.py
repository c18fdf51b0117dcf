"""From a user's JSON schema to a grammar, and to the check of what a grammar cannot enforce.

    schema ─ normal_form ─┬─ values ─ grammar ─→ Lark, which steers the reply
                          └─ validation       ─→ a verdict on the finished reply

llguidance has a compiler for schemas, which we use only for ranges of numbers. It takes keys in one
order, refuses what it cannot enforce in full, and cuts escapes in strings that have a pattern.
"""
