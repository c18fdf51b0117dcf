"""Converts a Lark grammar into a regular expression, which a JSON schema can hold as a `pattern`.

A custom tool's grammar describes its input, but the model writes that input as a string argument,
with its format's escapes. A schema's pattern already allows for those. A grammar whose rules
refer to themselves has no such expression, and is refused.
"""

import json
import re

MAX_LEN = 1 << 15
TOKEN = re.compile(
    r"""
      (?P<skip> [ \t\r]+ | (?://|\#).* | ->[ \t]*\w+ | \n[ \t\r]*(?=\||\n|//|\#) )
    | (?P<string> "(?:\\.|[^"\\\n])*"i? )
    | (?P<regex> /(?:\\.|[^/\\\n])+/[a-z]* )
    | (?P<name> %?[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)* ) (?:\.-?\d+)?
    | (?P<repeat> [?*+] | \{\d*,?\d*\} | ~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)? )
    | (?P<sign> \.\. | [\s\S] )
    """,
    re.VERBOSE,
)
INT, EXPONENT = "[0-9]+", "[eE][+-]?[0-9]+"
DECIMAL = rf"{INT}\.[0-9]*|\.{INT}"
FLOAT = f"{INT}{EXPONENT}|(?:{DECIMAL})(?:{EXPONENT})?"
COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": INT,
    "SIGNED_INT": f"[+-]?{INT}",
    "DECIMAL": DECIMAL,
    "FLOAT": FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{FLOAT})",
    "NUMBER": f"{FLOAT}|{INT}",
    "SIGNED_NUMBER": f"[+-]?(?:{FLOAT}|{INT})",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}
"""The terminals of `%import common`."""
Token = tuple[str, str]


def pattern_of(grammar: str) -> str:
    """A regex, without anchors, for the grammar's texts. Raises a `ValueError` with the cause."""
    if len(grammar) > MAX_LEN:
        raise ValueError(f"the grammar is past the limit of {MAX_LEN} characters")
    try:
        return _Converter(grammar).whole()
    except RecursionError:
        raise ValueError("the grammar is nested too deeply") from None


def literal(text: str) -> str:
    """A regex for this text, with only the escapes that every dialect takes."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", r"\n")


class _Converter:
    def __init__(self, grammar: str) -> None:
        self._definitions: dict[str, list[Token]] = {}
        self._patterns: dict[str, str | None] = {}
        """None while a definition is being converted."""
        self._gap = ""
        """What may come before each terminal of a rule."""
        ignored: list[Token] = []
        for line in _lines(grammar):
            match line[1:] if line[0][1] in ("?", "!") else line:  # these only shape a parse tree
                case [("name", "%import"), ("name", path), *rest] if path.startswith("common"):
                    for name in [text for kind, text in rest if kind == "name"] or [path[7:]]:
                        self._patterns |= {name: f"(?:{COMMON[name]})"} if name in COMMON else {}
                case [("name", "%ignore"), *body]:
                    ignored += [("sign", "|"), *body]
                case [("name", name), ("sign", ":"), *body]:
                    self._definitions[name] = body
                case _:
                    start = " ".join(text for _, text in line[:3])[:80]
                    raise ValueError(f"the line that begins {start!r} is not supported")
        skipped = self._all_of(ignored[1:], "")
        self._gap = f"(?:{skipped})*" if skipped else ""

    def whole(self) -> str:
        return self._named("start") + self._gap

    def _named(self, name: str) -> str:
        if name not in self._patterns:
            if name not in self._definitions:
                raise ValueError(f"{name[:80]} is not defined")
            self._patterns[name] = None
            gap = "" if name.isupper() else self._gap
            self._patterns[name] = self._all_of(self._definitions[name], gap)
        if (pattern := self._patterns[name]) is None:
            raise ValueError(f"the rule {name[:80]} refers to itself, which is not supported")
        return pattern

    def _all_of(self, body: list[Token], gap: str) -> str:
        return self._alternatives([("sign", "\n"), *reversed(body)], "\n", gap)

    def _alternatives(self, left: list[Token], closing: str, gap: str) -> str:
        """Consumes tokens from the end of `left`, up to `closing`."""
        branches: list[list[str]] = [[]]
        length = 0
        while (token := left.pop()) != ("sign", closing):
            kind, text = token
            if token == ("sign", "|"):
                branches.append([])
            elif kind == "repeat" and branches[-1]:
                bounds = "{" + ",".join(re.findall(r"\d+", text)) + "}" if "~" in text else text
                branches[-1][-1] = f"(?:{branches[-1][-1]}){bounds}"
            else:
                branches[-1].append(self._item(token, left, gap))
                if (length := length + len(branches[-1][-1])) > MAX_LEN:
                    raise ValueError(f"the grammar expands past {MAX_LEN} characters")
        either = "|".join(map("".join, branches))
        return f"(?:{either})" if len(branches) > 1 else either

    def _item(self, token: Token, left: list[Token], gap: str) -> str:
        match token:
            case ("sign", "("):
                return self._alternatives(left, ")", gap)
            case ("sign", "["):
                return f"(?:{self._alternatives(left, ']', gap)})?"
            case ("name", name):
                return gap * name.isupper() + self._named(name)
            case ("regex", text):
                source, _, flags = text[1:].rpartition("/")
                return f"{gap}(?{flags.replace('u', '')}:{source})"
            case ("string", text) if left[-1] == ("sign", "..") and left[-2][0] == "string":
                ends, left[-2:] = (_unquoted(text), _unquoted(left[-2][1])), []
                if all(len(end) == 1 for end in ends):
                    return gap + "[" + "-".join(rf"\x{{{ord(end):x}}}" for end in ends) + "]"
            case ("string", text):
                pattern = literal(_unquoted(text))
                return gap + (f"(?i:{pattern})" if text.endswith("i") else pattern)
        found = "the end of a rule" if token[1] == "\n" else repr(token[1][:80])
        raise ValueError(f"{found} is unexpected")


def _lines(grammar: str) -> list[list[Token]]:
    lines: list[list[Token]] = [[]]
    for found in TOKEN.finditer(grammar):
        kind = str(found.lastgroup)
        if found[0] == "\n" and kind == "sign":
            lines.append([])
        elif kind != "skip":
            lines[-1].append((kind, found[kind]))
    return [line for line in lines if line]


def _unquoted(string: str) -> str:
    as_json = re.sub(r"\\x(\w\w)|\\.", lambda e: rf"\u00{e[1]}" if e[1] else e[0], string)
    try:
        return json.loads(as_json.removesuffix("i"), strict=False)
    except ValueError:
        raise ValueError(f"the string {string[:80]} has an unknown escape") from None
