"""Prevents message text from being encoded as control tokens, which only the template may emit.

To tell where a control token came from, the chat is rendered twice: once unchanged, and once with
the brackets in its messages replaced by placeholder characters. However the template cuts, joins or
wraps the messages, every control token in the second text is the template's. If the first text has
the same ones, the chat is tokenized exactly as transformers would. Any extra ones came from a
message, and are tokenized as plain text.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from tidar_jax.errors import UsageError
from tidar_jax.text import chat, tools
from tidar_jax.text.chat import Chat, Rendered, TextParts, Turn
from tidar_jax.text.reply_parser import ALL_MARKERS

Offsets = list[tuple[int, int]]
WITH_BARS = re.compile(r"<[|\uff5c].+[|\uff5c]>|<\|\w+>|<\w+\|>")
"""Like llama.cpp's converter, we treat an added token like `<|this|>` as a control token. Gemma 4's
have one bar, and its GGUF files flag only some of them."""
IN_BRACKETS = re.compile(r"<.+>|\[.+\]")
REPLY_MARKER = re.compile(r"think|thought|tool.call", re.IGNORECASE)
BARS = "|\uff5c"
BREAK = "\U0010ffff"  # a code point that Unicode reserves for a program's internal use
FIRST_PLACEHOLDER = 0x20000
"""Placeholders are rare ideographs. Unlike private-use code points, `repr` keeps them."""


class ControlTokens:
    """The added tokens that give a chat its structure."""

    def __init__(
        self, backend: tokenizers.Tokenizer, templates: Iterable[str], named: Collection[str]
    ) -> None:
        """`named` are the tokens that the tokenizer's config names, such as its `eos_token`."""
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        around_turns = "\n".join(map(_text_around_turns, templates))
        self.by_id = {
            index: token.content
            for index, token in self._added.items()
            if len(token.content.strip()) > 1
            and (token.special or token.content in named or _marks_turns(token, around_turns))
        }
        spellings = list(self.by_id.values())
        self._starts = re.compile(f"(?=({_any_of(spellings)}))")
        in_replies = [
            token.content for token in self._added.values() if _is_reply_marker(token.content)
        ]
        self._reply_markers = re.compile(f"({_any_of([*ALL_MARKERS, *in_replies])})")
        self._to_hide = sorted({piece for text in spellings for piece in _required_pieces(text)})

    def render(self, given: Chat, render: Callable[[Chat], list[Rendered]]) -> list[Rendered]:
        """Calls `render` on the chat, and records which control tokens came from its messages."""
        texts = render(given)
        used = set().union(*(rendered.text for rendered in texts))
        unused = (char for char in map(chr, itertools.count(FIRST_PLACEHOLDER)) if char not in used)
        placeholders = {piece: next(unused) + piece[1:] for piece in self._to_hide}
        try:
            escaped = self._escaped(given, placeholders)
            if escaped == given:
                return texts
        except RecursionError:
            raise UsageError("the chat is nested too deeply") from None
        safe_texts = render(escaped)
        if list(map(self._tokens_in, safe_texts)) == list(map(self._tokens_in, texts)):
            return texts
        originals = {ord(placeholder[0]): piece[0] for piece, placeholder in placeholders.items()}
        return [self._restored(rendered, originals) for rendered in safe_texts]

    def as_reply(self, text: str) -> Rendered:
        """Treats `text` as an assistant's message, without applying a template."""
        given = Chat([{"role": "assistant", "content": text}], None, {})
        return self.render(given, lambda reply: [Rendered(reply.turns[0]["content"])])[0]

    def encode(self, rendered: Rendered, *, with_offsets: bool) -> tuple[list[int], Offsets]:
        """The token ids and, if `with_offsets` (which doubles the cost), their character ranges."""
        if not rendered.literal_starts:
            encode = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
            [encoding] = encode([rendered.text], add_special_tokens=False)
            ids = encoding.ids
            # A normalizer, or the vocabulary itself, may turn other text into a control token.
            if sum(index in self.by_id for index in ids) <= len(self._tokens_in(rendered)):
                return ids, encoding.offsets if with_offsets else []
        return self._encode_as_text(rendered)

    def _tokens_in(self, rendered: Rendered) -> list[str]:
        return self._starts.findall(rendered.text)

    def _escaped(self, given: Chat, placeholders: Mapping[str, str]) -> Chat:
        """Replaces all text that could form a control token with placeholders of equal length."""

        def hide(text: str) -> str:
            for piece, placeholder in placeholders.items():
                text = text.replace(piece, placeholder)
            return text

        def hide_in_reply(text: str) -> str:
            pieces = self._reply_markers.split(text)
            pieces[::2] = map(hide, pieces[::2])
            return "".join(pieces)

        def hide_in_turn(turn: Turn) -> Turn:
            hidden = _map_text(hide, turn)
            if turn["role"] == "assistant":
                hidden["content"] = _map_text(hide_in_reply, turn["content"])
            return hidden

        turns = list(map(hide_in_turn, given.turns))
        return Chat(turns, _map_text(hide, given.tools), _map_text(hide, given.variables))

    def _restored(self, escaped: Rendered, originals: Mapping[int, str]) -> Rendered:
        text = escaped.text.translate(originals)
        by_template = {found.start() for found in self._starts.finditer(escaped.text)}
        every = (found.start() for found in self._starts.finditer(text))
        return escaped._replace(
            text=text, literal_starts=[at for at in every if at not in by_template]
        )

    def _encode_as_text(self, rendered: Rendered) -> tuple[list[int], Offsets]:
        """Encodes the control tokens that came from messages as plain text.

        A `BREAK` inside each one hides it from the added-token matcher, and is removed before the
        rest of tokenization.
        """
        cuts = [0, *(at + 1 for at in rendered.literal_starts), len(rendered.text)]
        text = BREAK.join(rendered.text[start:stop] for start, stop in itertools.pairwise(cuts))
        breaks = [at + count for count, at in enumerate(cuts[1:-1])]
        backend, our_ids = self._break_remover
        [encoding] = backend.encode_batch([text], add_special_tokens=False)
        ids: list[int] = []
        offsets: Offsets = []
        for index, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            tokens = [our_ids.get(index, index)]
            spelling = self.by_id.get(tokens[0])
            if spelling and spelling not in text[start:stop] and index != self._unknown:
                tokens = [token.id for char in spelling for token in backend.model.tokenize(char)]
            start, stop = (at - bisect.bisect_left(breaks, at) for at in (start, stop))
            ids += tokens
            offsets += [(start, stop)] * len(tokens)
        return ids, offsets

    @functools.cached_property
    def _unknown(self) -> int | None:
        return self._backend.token_to_id(getattr(self._backend.model, "unk_token", None) or "")

    @functools.cached_property
    def _break_remover(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A tokenizer with the same vocabulary that matches control tokens and then removes each
        `BREAK`, with a map from its added-token ids to the original ids."""
        backend = tokenizers.Tokenizer(self._backend.model)
        steps = [tokenizers.normalizers.Replace(BREAK, ""), self._backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([s for s in steps if s is not None])
        backend.pre_tokenizer = self._backend.pre_tokenizer
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized and index not in self.by_id,
                )
                for index, token in sorted(self._added.items())
            ]
        )
        added = self._added.items()
        return backend, {backend.token_to_id(token.content): index for index, token in added}


@functools.lru_cache(maxsize=4)
def control_tokens(
    backend: tokenizers.Tokenizer, templates: tuple[str, ...], named: tuple[str, ...]
) -> ControlTokens:
    """Cached, since a `Tokenizer` is copied even for small changes such as its date."""
    return ControlTokens(backend, templates, named)


def _is_reply_marker(spelling: str) -> bool:
    """Whether the model writes this token inside its replies, around reasoning or a tool call."""
    return spelling in ALL_MARKERS or bool(REPLY_MARKER.search(spelling))


def _marks_turns(token: tokenizers.AddedToken, around_turns: str) -> bool:
    """Whether a non-special added token delimits turns. Gemma's newlines, for example, do not."""
    text = token.content
    in_template = IN_BRACKETS.fullmatch(text.strip()) and text in around_turns
    return bool(WITH_BARS.fullmatch(text) or (in_template and not _is_reply_marker(text)))


def _text_around_turns(template: str) -> str:
    chats = ("user assistant user", "system user", "user assistant tool")
    turn = {"content": "Hello", "tool_call_id": "a" * tools.ID_LEN}
    no_tools: tuple[list[Any] | None, ...] = (None, [])  # a `tool_use` template needs a list
    return "\n".join(
        chat.probe(template, [turn | {"role": role} for role in roles.split()], tools=offered)
        for roles in chats
        for offered in no_tools
    )


def _required_pieces(spelling: str) -> list[str]:
    """What a message needs to form this token: its brackets and bars, or else all of it."""
    signs = {spelling[0], spelling[-1], *(bar for bar in BARS if bar in spelling)}
    return [sign for sign in signs if re.match(r"[^\w\s]", sign)] or [spelling]


def _map_text(change: Callable[[str], str], value: Any) -> Any:
    """Changes every string in a JSON value, keys included."""
    if isinstance(value, TextParts):
        return TextParts.of(list(map(change, value.parts)))
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_text(change, key): _map_text(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_text(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _any_of(words: Sequence[str]) -> str:
    """A regex for the longest of these words. It is a trie, since there may be thousands."""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in itertools.groupby(sorted(filter(None, words)), lambda word: word[0])
    ]
    branches += [""] * ("" in words)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
