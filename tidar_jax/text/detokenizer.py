"""Decodes a reply incrementally, and finds stop strings even inside a token or a step's drafts."""

from collections.abc import Collection, Sequence

from tidar_jax.text.tokenizer import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class StopFinder:
    """Finds stop strings, and holds back any text that could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self._held = stops, ""
        self.found: str | None = None
        """The stop string that ended the text."""

    def add(self, text: str, *, may_stop: bool, tentative: str = "") -> None:
        """Appends `text`. `tentative` is searched too, but kept only up to a stop string in it."""
        searched, self._held = len(self._held), self._held + text
        whole = self._held + tentative
        places = ((whole.find(s, max(searched - len(s) + 1, 0)), s) for s in self.stops)
        if may_stop and (matches := [(at, stop) for at, stop in places if at >= 0]):
            at, self.found = min(matches)
            self._held = whole[:at]

    def take(self, *, last: bool) -> str:
        """Returns the new text that is safe to emit or, if `last`, all remaining text."""
        longest = 0 if last else max(map(len, self.stops), default=0)
        starts = range(max(len(self._held) - longest, 0), len(self._held))
        partial_stops = (
            at for at in starts if any(s.startswith(self._held[at:]) for s in self.stops)
        )
        end = next(partial_stops, len(self._held))
        text, self._held = self._held[:end], self._held[end:]
        return text


class Detokenizer:
    """Decodes tokens, holding back partial characters and possible starts of a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        *,
        continues: bool = False,
        markers: Collection[str] = (),
        min_tokens: int = 0,
    ) -> None:
        """A reply that `continues` a text keeps its leading space. `markers` are the special tokens
        that stay in the text. Stop strings that end within the first `min_tokens` are ignored."""
        self.tokenizer, self._finder, self._markers = tokenizer, StopFinder(stops), markers
        self._min_tokens_left = min_tokens
        self.stop_string: str | None = None
        # Special tokens are not in the text, so a stop string that is one is matched by id.
        self._stop_tokens = {
            token: stop
            for stop in stops
            if (token := tokenizer.backend.token_to_id(stop)) is not None
            and not tokenizer.decode_with([token], markers)
        }
        # A token's text can depend on the previous token, so the last piece is kept as context.
        self._context = tokenizer.prefix_tokens if continues else []
        self._pending: list[int] = []
        self.pieces: list[str] = []
        """The text that each token so far has completed."""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def feed(self, token_ids: list[int]) -> int:
        """Returns the number of tokens consumed: all, or up to the end of a stop string."""
        for count, token in enumerate(token_ids, 1):
            self._pending.append(token)
            # The pending tokens join the text once they end on a whole character.
            piece = unsettled = self._decode_pending()
            if piece and not piece.endswith(INCOMPLETE):
                self._context, self._pending, unsettled = self._pending, [], ""
            self.pieces.append("" if unsettled else piece)
            self._min_tokens_left -= 1
            may_stop, tentative = self._min_tokens_left < 0, unsettled.rstrip(INCOMPLETE)
            self._finder.add("" if unsettled else piece, may_stop=may_stop, tentative=tentative)
            if self._finder.found:
                self._pending = []
            if stop := self._finder.found or (may_stop and self._stop_tokens.get(token)):
                self.stop_string = stop
                return count
        return len(token_ids)

    def take(self, *, last: bool = False) -> str:
        """Returns the new text that is safe to emit or, if `last`, all remaining text."""
        return self._finder.take(last=last) + (self._decode_pending() if last else "")

    def _decode_pending(self) -> str:
        before, whole = (
            self.tokenizer.decode_with(tokens, self._markers)
            for tokens in (self._context, self._context + self._pending)
        )
        return whole[len(before) :]
