"""Writes the rules for members that may come in any order, but each only once.

Listing the orders would take a rule for each subset of the members. llguidance's rules can instead
carry a 64-bit parameter, so one rule serves, with a bit for each member that has been written:

    obj:          "{" obj_first::0x0
    obj_first::_: "}" %if bit_set(0)  |  obj_one::_
    obj_one::_:   QUERY obj_next::set_bit(0) %if bit_clear(0)  |  LIMIT obj_next::set_bit(1) %if ...
    obj_next::_:  "}" %if bit_set(0)  |  ", " obj_one::_ %if not(is_ones([0:2]))

Members that must keep their order share a counter in place of bits. Where the bits run out,
required members keep their order, which loses none, and optional ones are not tracked, so that only
validation finds one that comes twice.
"""

from typing import NamedTuple

PARAMETER_BITS = 64
MAX_COUNT = (1 << 16) - 1
"""A larger limit on the number of members is left to validation."""


class Members(NamedTuple):
    """Each is a Lark expression."""

    required: list[str]
    optional: list[str]
    repeatable: list[str]
    least: int = 0
    most: int | None = None


class Punctuation(NamedTuple):
    opening: str
    separator: str
    closing: str


def rules(name: str, members: Members, marks: Punctuation, *, keep_order: bool) -> list[str]:
    """`keep_order` is for a model that has not seen the schema, and must be led to the required
    members. They come as listed, the optional ones anywhere between, and the repeatable last."""
    required, (opening, separator, closing) = members.required, marks
    # From here on, the limits count only the members that are not required.
    least = min(max(members.least - len(required), 0), MAX_COUNT)
    most = (
        None if members.most is None or members.most > MAX_COUNT else members.most - len(required)
    )
    optional, repeatable = ([], []) if most == 0 else (members.optional, members.repeatable)
    if not optional and not repeatable and (keep_order or len(required) < 2):
        return [f"{name}: {opening} {f' {separator} '.join(required)} {closing}"]
    if not optional and not required:
        listed = repeated(f"({' | '.join(repeatable)})", separator, least, most)
        return [f"{name}: {opening} {listed} {closing}"]

    count_bits = max(least, most or 0).bit_length()
    all_fit = len(required) + len(optional) + count_bits <= PARAMETER_BITS
    order_bits = len(required).bit_length() if keep_order or not all_fit else 0
    free_bits = PARAMETER_BITS - count_bits - order_bits
    unordered = [] if keep_order else required[:free_bits]
    ordered, room = required[len(unordered) :], free_bits - len(unordered)
    tracked, untracked = optional[:room], optional[room:]
    order = f"[{free_bits}:{free_bits + order_bits}]"
    count = f"[{free_bits + order_bits}:{PARAMETER_BITS}]"

    has_required = _all_of(
        f"is_ones([0:{len(unordered)}])" if unordered else "",
        f"eq({order}, {len(ordered)})" if ordered else "",
    )
    may_close = _all_of(has_required, f"ge({count}, {least})" if least else "")
    has_room = f"lt({count}, {most})" if most else ""
    may_repeat = _all_of(has_room, has_required if keep_order else "")
    has_all = f"is_ones([{len(unordered)}:{len(unordered) + len(tracked)}])" if tracked else "true"
    may_add = _all_of(has_room, "" if untracked or repeatable else f"not({has_all})")
    may_go_on = f"or(not({has_required}), {may_add})" if has_required and may_add else may_add

    after_optional = f"{name}_counted" if count_bits else f"{name}_next"
    each = [
        *(f"{m} {name}_next::set_bit({n}) %if bit_clear({n})" for n, m in enumerate(unordered)),
        *(f"{m} {name}_next::incr({order}) %if eq({order}, {n})" for n, m in enumerate(ordered)),
        *(
            _when(f"{member} {after_optional}::set_bit({n})", _all_of(f"bit_clear({n})", has_room))
            for n, member in enumerate(tracked, len(unordered))
        ),
        *(_when(f"{member} {after_optional}::_", has_room) for member in untracked),
        *(_when(f"{member} {after_optional}::_", may_repeat) for member in repeatable),
    ]
    end = _when(closing, may_close)
    return [
        f"{name}: {opening} {name}_first::0x0",
        f"{name}_first::_: {end} | {name}_one::_",
        f"{name}_one::_: {' | '.join(each)}",
        f"{name}_next::_: {end} | {_when(f'{separator} {name}_one::_', may_go_on)}",
        # The condition always holds. llguidance drops a rule that has none, with its increment.
        *([f"{name}_counted::_: {name}_next::incr({count}) %if ge(_, 0)"] if count_bits else []),
    ]


def repeated(item: str, separator: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    bounds = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    some = item if most == 1 else f"{item} ({separator} {item}){bounds}"
    return some if least else f"({some})?"


def _all_of(first: str, second: str) -> str:
    return f"and({first}, {second})" if first and second else first or second


def _when(expression: str, condition: str) -> str:
    return f"{expression} %if {condition}" if condition else expression
