"""Writes the Lark grammar for a schema's values, as JSON or in another tool-argument syntax.

llguidance's lexer cannot backtrack, so all alternatives must split text the same way: a string, a
number and a punctuation mark are each one terminal.
"""

import json
import re
from typing import Any

from tidar_jax.text.json_schema import members, validation
from tidar_jax.text.json_schema.members import Members, Punctuation
from tidar_jax.text.json_schema.scalars import number_rule, string_terminal
from tidar_jax.text.json_schema.strings import Text
from tidar_jax.text.json_schema.syntax import (
    BARE_KEY,
    GEMMA_QUOTE,
    NOTATIONS,
    XML_END,
    XML_VALUE_END,
    Notation,
    Syntax,
    spellings,
)
from tidar_jax.text.json_schema.time_limit import time_left
from tidar_jax.text.json_schema.values import Array, Constant, Number, Object, Option, Value

KEY_PATTERNS = {"xml": r"^[^<>\n]+$", "keywords": r"^[\w.-]+$", "python": r"^[\w.-]+$"}
KEY_PATTERNS |= {"gemma": BARE_KEY}


def lark_of(values: list[Value], syntax: Syntax) -> str:
    """Raises a `ValueError` if no value fits."""
    return _Writer(values, syntax).lark()


class _Writer:
    def __init__(self, values: list[Value], syntax: Syntax) -> None:
        self._root, self._syntax = values[0], syntax
        self._notation = NOTATIONS.get(syntax, Notation())
        self._rules: list[str] = []
        self._terminals: dict[str, str] = {}
        self._names: dict[Value, str] = {}
        self._unwritten: list[Value] = []
        # A reply must never enter a rule that it cannot finish, so find the satisfiable values.
        self._possible: set[Value] = set()
        known = -1
        while known < len(self._possible):
            known = len(self._possible)
            for value in reversed(values):
                if value not in self._possible and any(map(self._is_possible, value.options)):
                    self._possible.add(value)

    def _is_possible(self, option: Option) -> bool:
        time_left()
        if isinstance(option, Text):
            return string_terminal(option, self._notation.quotes[0]) is not None
        if isinstance(option, Number):
            return number_rule(json.dumps(option)) is not None
        if isinstance(option, Array):
            maximum = self._max_items(option)
            return maximum is None or option.minimum <= maximum
        if isinstance(option, Object):
            keys = {key for key, value in option.listed.items() if value in self._possible}
            has_enough = option.minimum <= len(keys) or bool(self._other_keys(option))
            needed = max(option.minimum, len(option.required))
            fits = option.maximum is None or needed <= option.maximum
            return option.required <= keys and has_enough and fits
        return True

    def _max_items(self, array: Array) -> int | None:
        items = enumerate([*array.first_items, array.other_items])
        limits = [array.maximum, *(index for index, item in items if item not in self._possible)]
        if (choices := _unique_choices(array)) is not None:
            limits.append(len(choices))
        return min((limit for limit in limits if limit is not None), default=None)

    def _other_keys(self, option: Object) -> list[tuple[Text, Value]]:
        return [(k, v) for k, v in option.others if v in self._possible and self._is_possible(k)]

    def _options(self, value: Value) -> list[Option]:
        return [option for option in value.options if self._is_possible(option)]

    def lark(self) -> str:
        options = self._options(self._root)
        if self._syntax in KEY_PATTERNS:
            starts = [self._object(o, self._syntax) for o in options if isinstance(o, Object)]
        else:
            starts = [self._value(self._root)] if options else []
        if not starts:
            raise ValueError(self._why_nothing_fits())
        for value in self._unwritten:  # the list grows as rules refer to further values
            self._rules.append(f"{self._names[value]}: {self._either(self._options(value))}")
        terminals = [f"{name}: {expression}" for name, expression in self._terminals.items()]
        return "\n".join([f"start: {' | '.join(starts)}", *self._rules, *terminals])

    def _why_nothing_fits(self) -> str:
        """An error message that names the innermost required property that no value satisfies."""
        path, seen = "$", [self._root]
        while blocked := [
            (key, inner)
            for option in seen[-1].options
            if isinstance(option, Object)
            for key, inner in option.listed.items()
            if key in option.required and inner not in self._possible and inner not in seen
        ]:
            path += f".{blocked[0][0]}"
            seen.append(blocked[0][1])
        return f"no value fits {path}: {json.dumps(seen[-1].parts, ensure_ascii=False)}"

    def _value(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = f"value{len(self._names)}"
            self._unwritten.append(value)
        return self._names[value]

    def _either(self, options: list[Option]) -> str:
        expressions, scalars = [], []
        for option in options:
            time_left()
            if isinstance(option, Constant) and not isinstance(option.value, dict | list):
                scalars.append(self._literal(option.value))
            elif isinstance(option, Constant):
                expressions.append(self._literal(option.value))
            elif isinstance(option, Text):
                scalars += filter(None, (self._quoted(option, q) for q in self._notation.quotes))
            elif isinstance(option, Number):
                expressions.append(str(number_rule(json.dumps(option))))
            elif isinstance(option, Array):
                expressions.append(self._array(option))
            else:
                expressions.append(
                    self._object(option, "gemma" if self._syntax == "gemma" else "json")
                )
        return " | ".join(expressions + ([self._terminal(" | ".join(scalars))] if scalars else []))

    def _terminal(self, expression: str) -> str:
        name = f"LEXEME{len(self._terminals)}"
        self._terminals[name] = expression
        return name

    def _string(self, text: Text, quote: str = "") -> str | None:
        name, definitions = string_terminal(text, quote) or (None, {})
        self._terminals |= definitions
        return name

    def _quoted(self, text: Text, quote: str) -> str | None:
        if not (contents := self._string(text, quote)):
            return None
        if quote == GEMMA_QUOTE:  # nothing can escape it, so its first occurrence ends the string
            contents = f"({contents} & {_without(quote)})"
        return f"{json.dumps(quote)} {contents} {json.dumps(quote)}"

    def _literal(self, value: Any) -> str:
        comma = f" {self._notation.comma} "
        if isinstance(value, dict):
            syntax: Syntax = "gemma" if self._syntax == "gemma" else "json"
            pairs = (f"{self._key(k, syntax)} {self._literal(v)}" for k, v in value.items())
            return f'"{{" {comma.join(pairs)} "}}"'
        if isinstance(value, list):
            return f'"[" {comma.join(map(self._literal, value))} "]"'
        first, *others = map(json.dumps, spellings(value, self._notation))
        return f"({' | '.join([first, *others])})" if others else first

    def _rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def _members(self, listed: Members, marks: Punctuation) -> str:
        name = f"rule{len(self._rules)}"
        self._rules += members.rules(name, listed, marks, keep_order=self._syntax == "answer")
        return name

    def _array(self, array: Array) -> str:
        minimum, maximum, comma = array.minimum, self._max_items(array), self._notation.comma
        if choices := _unique_choices(array):
            items = Members([], [*map(self._literal, choices)], [], minimum, array.maximum)
            return self._members(items, Punctuation('"["', comma, '"]"'))
        first = array.first_items[:maximum]
        rest, more = "", None if maximum is None else maximum - len(first)
        if more != 0:
            item = self._value(array.other_items)
            rest = members.repeated(item, comma, max(minimum - len(first), 1), more)
        # From the back: what follows the first `count` items is optional once there are enough.
        for count in range(len(first), -1, -1):
            if rest:
                rest = self._rule(f"{comma if count else ''} {rest}") + "?" * (count >= minimum)
            if count:
                rest = f"{self._value(first[count - 1])} {rest}"
        return f'"[" {rest} "]"'

    def _object(self, option: Object, syntax: Syntax) -> str:
        listed = {
            key: self._member(key, value, syntax)
            for key, value in option.listed.items()
            if value in self._possible
        }
        required = [member for key, member in listed.items() if key in option.required]
        optional = [member for key, member in listed.items() if key not in option.required]
        others = [self._member(keys, value, syntax) for keys, value in self._other_keys(option)]
        every = Members(
            required, optional, list(filter(None, others)), option.minimum, option.maximum
        )
        if syntax == "xml":
            return self._members(every, Punctuation("", "", json.dumps(XML_END)))
        opening, closing = map(json.dumps, "()" if syntax in ("keywords", "python") else "{}")
        return self._members(every, Punctuation(opening, self._notation.comma, closing))

    def _member(self, key: str | Text, value: Value, syntax: Syntax) -> str:
        """The rule for one object member, or "" if this syntax cannot express any of its keys."""
        time_left()
        if not (name := self._key(key, syntax)):
            return ""
        return f"{name} {self._xml_value(value) if syntax == 'xml' else self._value(value)}"

    def _key(self, key: str | Text, syntax: Syntax) -> str:
        """A key with the punctuation after it, or "" if this syntax cannot express it."""
        after = '"="' if syntax in ("keywords", "python") else self._notation.colon
        ways = []
        if syntax in KEY_PATTERNS and (bare := self._bare_key(key, syntax)):
            whole = rf'"<parameter=" {bare} ">\n"' if syntax == "xml" else f"{bare} {after}"
            ways.append(self._terminal(whole))
        if syntax in ("json", "gemma") or (isinstance(key, str) and not ways):
            quoted = self._literal(key) if isinstance(key, str) else self._either([key])
            ways.append(f"{quoted} {after}")
        return self._rule(" | ".join(ways)) if len(ways) > 1 else "".join(ways)

    def _bare_key(self, key: str | Text, syntax: Syntax) -> str | None:
        if isinstance(key, Text):
            return self._string(key._replace(patterns=(*key.patterns, KEY_PATTERNS[syntax])))
        return json.dumps(key) if syntax == "xml" or re.fullmatch(BARE_KEY, key) else None

    def _xml_value(self, value: Value) -> str:
        """A string is unquoted. Other values are JSON, or Python's `True`, `False`, `None`."""
        end = json.dumps(XML_VALUE_END)
        texts: list[str] = []
        others: list[Option] = []
        options = self._options(value)
        # Otherwise the lexer would read an array or object as a constrained string, and get stuck.
        brackets = tuple({f"^[{bracket}]" for bracket in map(_opening_bracket, options) if bracket})
        for option in options:
            if isinstance(option, Text):
                text = option if option == Text() else option._replace(excluded_patterns=brackets)
                texts += filter(None, [self._string(text)])
            elif isinstance(option, Constant) and not isinstance(option.value, dict | list):
                texts += map(json.dumps, sorted({str(option.value), _xml_spelling(option.value)}))
            else:
                others.append(option)
        choices = [rf'({self._either(others)}) "\n"? {end}'] if others else []
        if texts:
            any_text = self._terminal(" | ".join(texts))
            choices.append(self._rule(rf'{any_text} "\n"? {end}', "[lazy]"))
        return self._rule(" | ".join(choices))


def _without(marker: str) -> str:
    """A regex for any text without a marker, whose first character must not recur in it.

    With a negation instead, llguidance would run out of fuel on a string with a large `maxLength`.
    """
    first, *middle, last = map(re.escape, marker)
    rest = f"(?:[^{first}{last}][^{first}]*)?"
    for character in reversed(middle):
        rest = f"(?:[^{first}{character}][^{first}]*|{character}{rest})?"
    return f"/[^{first}]*(?:{first}{rest})*/"


def _opening_bracket(option: Option) -> str | None:
    kind = type(option.value if isinstance(option, Constant) else option)
    return {Array: "[", list: "[", Object: "{", dict: "{"}.get(kind)


def _xml_spelling(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _unique_choices(array: Array) -> list[Any] | None:
    """The possible items of a `uniqueItems` array over an enum, or None for any other array."""
    options = array.other_items.options
    constants = [option.value for option in options if isinstance(option, Constant)]
    if not array.unique or array.first_items or len(constants) < len(options):
        return None
    return list({validation.identity(value): value for value in constants}.values())
