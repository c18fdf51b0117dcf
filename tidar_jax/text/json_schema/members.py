"""Writes the rules for members that may come in any order, but each only once.

Listing the orders would take a rule for each subset of the members. llguidance's rules can instead
carry a 64-bit parameter, so one rule serves, with a bit for each member that has been written:

    obj:          "{" obj_first::0x0
    obj_first::_: "}" %if bit_set(0)  |  obj_one::_
    obj_one::_:   QUERY obj_next::set_bit(0) %if bit_clear(0)  |  LIMIT obj_next::set_bit(1) %if ...
    obj_next::_:  "}" %if bit_set(0)  |  ", " obj_one::_ %if not(is_ones([0:2]))

Members that must keep their order share a counter instead of using bits. If the bits run out,
required members are forced into schema order, and optional ones are not tracked, so a repeated
optional member is caught only by validation.
"""

from typing import NamedTuple

PARAMETER_BITS = 64
MAX_COUNT = (1 << 16) - 1
"""A larger limit on the number of members is left to validation."""


class Members(NamedTuple):
    """An object's members or an array's unique items, each as a Lark expression."""

    required: list[str]
    optional: list[str]
    repeatable: list[str]
    minimum: int = 0
    maximum: int | None = None


class Punctuation(NamedTuple):
    opening: str
    separator: str
    closing: str


def rules(name: str, members: Members, marks: Punctuation, *, keep_order: bool) -> list[str]:
    """The Lark rules for a list of members.

    `keep_order` guides a model that has not seen the schema: required members come in the listed
    order, optional ones anywhere between them, and repeatable ones last.
    """
    required, (opening, separator, closing) = members.required, marks
    # From here on, the limits count only the members that are not required.
    minimum = min(max(members.minimum - len(required), 0), MAX_COUNT)
    maximum = (
        None
        if members.maximum is None or members.maximum > MAX_COUNT
        else members.maximum - len(required)
    )
    optional, repeatable = ([], []) if maximum == 0 else (members.optional, members.repeatable)
    if not optional and not repeatable and (keep_order or len(required) < 2):
        return [f"{name}: {opening} {f' {separator} '.join(required)} {closing}"]
    if not optional and not required:
        listed = repeated(f"({' | '.join(repeatable)})", separator, minimum, maximum)
        return [f"{name}: {opening} {listed} {closing}"]

    count_bits = max(minimum, maximum or 0).bit_length()
    all_fit = len(required) + len(optional) + count_bits <= PARAMETER_BITS
    order_bits = len(required).bit_length() if keep_order or not all_fit else 0
    free_bits = PARAMETER_BITS - count_bits - order_bits
    unordered = [] if keep_order else required[:free_bits]
    ordered, bits_left = required[len(unordered) :], free_bits - len(unordered)
    tracked, untracked = optional[:bits_left], optional[bits_left:]
    order = f"[{free_bits}:{free_bits + order_bits}]"
    count = f"[{free_bits + order_bits}:{PARAMETER_BITS}]"

    has_required = _all_of(
        f"is_ones([0:{len(unordered)}])" if unordered else "",
        f"eq({order}, {len(ordered)})" if ordered else "",
    )
    may_close = _all_of(has_required, f"ge({count}, {minimum})" if minimum else "")
    below_maximum = f"lt({count}, {maximum})" if maximum else ""
    may_repeat = _all_of(below_maximum, has_required if keep_order else "")
    has_all = f"is_ones([{len(unordered)}:{len(unordered) + len(tracked)}])" if tracked else "true"
    may_add = _all_of(below_maximum, "" if untracked or repeatable else f"not({has_all})")
    may_continue = f"or(not({has_required}), {may_add})" if has_required and may_add else may_add

    after_optional = f"{name}_counted" if count_bits else f"{name}_next"
    each = [
        *(f"{m} {name}_next::set_bit({n}) %if bit_clear({n})" for n, m in enumerate(unordered)),
        *(f"{m} {name}_next::incr({order}) %if eq({order}, {n})" for n, m in enumerate(ordered)),
        *(
            _when(
                f"{member} {after_optional}::set_bit({n})",
                _all_of(f"bit_clear({n})", below_maximum),
            )
            for n, member in enumerate(tracked, len(unordered))
        ),
        *(_when(f"{member} {after_optional}::_", below_maximum) for member in untracked),
        *(_when(f"{member} {after_optional}::_", may_repeat) for member in repeatable),
    ]
    end = _when(closing, may_close)
    return [
        f"{name}: {opening} {name}_first::0x0",
        f"{name}_first::_: {end} | {name}_one::_",
        f"{name}_one::_: {' | '.join(each)}",
        f"{name}_next::_: {end} | {_when(f'{separator} {name}_one::_', may_continue)}",
        # The condition always holds. Without one, llguidance drops the rule and its increment.
        *([f"{name}_counted::_: {name}_next::incr({count}) %if ge(_, 0)"] if count_bits else []),
    ]


def repeated(item: str, separator: str, minimum: int, maximum: int | None) -> str:
    if maximum == 0:
        return ""
    bounds = f"{{{max(minimum - 1, 0)},{'' if maximum is None else maximum - 1}}}"
    some = item if maximum == 1 else f"{item} ({separator} {item}){bounds}"
    return some if minimum else f"({some})?"


def _all_of(first: str, second: str) -> str:
    return f"and({first}, {second})" if first and second else first or second


def _when(expression: str, condition: str) -> str:
    return f"{expression} %if {condition}" if condition else expression
