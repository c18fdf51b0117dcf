"""Keeps the text of a chat's messages from becoming control tokens. Only the template writes those.

To tell who wrote a control token, the chat is rendered twice: as it is, and with the brackets in
its messages replaced by other characters. Whatever the template cuts, joins or wraps, the tokens in
the second text are its own. If the first has the same ones, the chat is an ordinary one, and is
tokenized exactly as transformers does it. If it has more, those are tokenized as plain text.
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
WITH_BARS = re.compile(r"<[|\uff5c].+[|\uff5c]>")
"""llama.cpp's converter also takes an added token like `<|this|>` for a control token."""
IN_BRACKETS = re.compile(r"<.+>|\[.+\]")
OF_A_REPLY = re.compile(r"think|thought|tool.call", re.IGNORECASE)
BARS = "|\uff5c"
BREAK = "\U0010ffff"  # a code point that Unicode reserves for a program's internal use
FIRST_STAND_IN = 0x20000
"""Rare ideographs. Unlike private code points they are printable, so Python's `repr` keeps them."""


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
        written = [token.content for token in self._added.values() if _is_of_a_reply(token.content)]
        self._reply_markers = re.compile(f"({_any_of([*ALL_MARKERS, *written])})")
        self._to_hide = sorted({piece for text in spellings for piece in _telling_pieces(text)})

    def render(self, given: Chat, render: Callable[[Chat], list[Rendered]]) -> list[Rendered]:
        """The texts that `render` makes of the chat, with the places of spelled-out tokens."""
        texts = render(given)
        used = set().union(*(rendered.text for rendered in texts))
        unused = (char for char in map(chr, itertools.count(FIRST_STAND_IN)) if char not in used)
        stand_ins = {piece: next(unused) + piece[1:] for piece in self._to_hide}
        try:
            disguised = self._disguised(given, stand_ins)
            if disguised == given:
                return texts
        except RecursionError:
            raise UsageError("the chat is nested too deeply") from None
        safe_texts = render(disguised)
        if list(map(self._tokens_in, safe_texts)) == list(map(self._tokens_in, texts)):
            return texts
        originals = {ord(stand_in[0]): piece[0] for piece, stand_in in stand_ins.items()}
        return [self._restored(rendered, originals) for rendered in safe_texts]

    def as_reply(self, text: str) -> Rendered:
        """Text that the assistant wrote, on its own."""
        given = Chat([{"role": "assistant", "content": text}], None, {})
        return self.render(given, lambda reply: [Rendered(reply.turns[0]["content"])])[0]

    def encode(self, rendered: Rendered, *, with_offsets: bool) -> tuple[list[int], Offsets]:
        """The token ids and, at twice the cost, the characters that each one covers."""
        if not rendered.spelled:
            encode = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
            [encoding] = encode([rendered.text], add_special_tokens=False)
            ids = encoding.ids
            # A normalizer, or the vocabulary itself, may make a control token of other text.
            if sum(index in self.by_id for index in ids) <= len(self._tokens_in(rendered)):
                return ids, encoding.offsets if with_offsets else []
        return self._encode_as_text(rendered)

    def _tokens_in(self, rendered: Rendered) -> list[str]:
        return self._starts.findall(rendered.text)

    def _disguised(self, given: Chat, stand_ins: Mapping[str, str]) -> Chat:
        """With no text left from which a control token could be made, and every length the same."""

        def hide(text: str) -> str:
            for piece, stand_in in stand_ins.items():
                text = text.replace(piece, stand_in)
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

    def _restored(self, disguised: Rendered, originals: Mapping[int, str]) -> Rendered:
        text = disguised.text.translate(originals)
        by_template = {found.start() for found in self._starts.finditer(disguised.text)}
        every = (found.start() for found in self._starts.finditer(text))
        return disguised._replace(text=text, spelled=[at for at in every if at not in by_template])

    def _encode_as_text(self, rendered: Rendered) -> tuple[list[int], Offsets]:
        """A break inside each spelled-out token hides it while the added tokens are looked for."""
        cuts = [0, *(at + 1 for at in rendered.spelled), len(rendered.text)]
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
        """A tokenizer that shares our vocabulary, finds the control tokens first, and then removes
        the breaks. Also our id for each of its added tokens."""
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
    """Cached, since a tokenizer is copied for as little as another date."""
    return ControlTokens(backend, templates, named)


def _is_of_a_reply(spelling: str) -> bool:
    """Whether the model writes this token inside its replies, around reasoning or a tool call."""
    return spelling in ALL_MARKERS or bool(OF_A_REPLY.search(spelling))


def _marks_turns(token: tokenizers.AddedToken, around_turns: str) -> bool:
    """For an added token that is not flagged special. Gemma's newlines are such tokens too."""
    text = token.content
    is_written = IN_BRACKETS.fullmatch(text.strip()) and text in around_turns
    return bool(WITH_BARS.fullmatch(text) or (is_written and not _is_of_a_reply(text)))


def _text_around_turns(template: str) -> str:
    chats = ("user assistant user", "system user", "user assistant tool")
    turn = {"content": "Hello", "tool_call_id": "a" * tools.ID_LEN}
    no_tools: tuple[list[Any] | None, ...] = (None, [])  # a `tool_use` template needs a list
    return "\n".join(
        chat.probe(template, [turn | {"role": role} for role in roles.split()], tools=offered)
        for roles in chats
        for offered in no_tools
    )


def _telling_pieces(spelling: str) -> list[str]:
    """What a message must hold to spell this token: its brackets and bars, or else all of it."""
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
    """A pattern for the longest of these words. It is a trie, since they may be thousands."""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in itertools.groupby(sorted(filter(None, words)), lambda word: word[0])
    ]
    branches += [""] * ("" in words)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
