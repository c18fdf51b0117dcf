"""Decodes a reply incrementally, and finds stop strings even inside a token or a step's drafts."""

from collections.abc import Collection, Sequence

from tidar_jax.text.tokenizer import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class StopFinder:
    """Finds stop strings, and holds back any text that could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.stopped = stops, False
        self._held = ""

    def add(self, text: str, *, may_stop: bool, tentative: str = "") -> None:
        """Appends `text`. `tentative` is searched too, but kept only up to a stop string in it."""
        searched, self._held = len(self._held), self._held + text
        whole = self._held + tentative
        places = (whole.find(stop, max(searched - len(stop) + 1, 0)) for stop in self.stops)
        if may_stop and (found := [at for at in places if at >= 0]):
            self._held, self.stopped = whole[: min(found)], True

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
        self.stopped = False
        # Special tokens are not in the text, so a stop string that is one is matched by id.
        self._stop_tokens = {
            token
            for token in map(tokenizer.backend.token_to_id, stops)
            if token is not None and not tokenizer.decode_with([token], markers)
        }
        # A token's text can depend on the previous token, so the last piece is kept as context.
        self._context = tokenizer.prefix_tokens if continues else []
        self._pending: list[int] = []

    def feed(self, token_ids: list[int]) -> int:
        """Returns the number of tokens consumed: all, or up to the end of a stop string."""
        for count, token in enumerate(token_ids, 1):
            self._pending.append(token)
            # The pending tokens join the text once they end on a whole character.
            piece = unsettled = self._decode_pending()
            if piece and not piece.endswith(INCOMPLETE):
                self._context, self._pending, unsettled = self._pending, [], ""
            self._min_tokens_left -= 1
            may_stop, tentative = self._min_tokens_left < 0, unsettled.rstrip(INCOMPLETE)
            self._finder.add("" if unsettled else piece, may_stop=may_stop, tentative=tentative)
            if self._finder.stopped:
                self._pending = []
            if self._finder.stopped or (may_stop and token in self._stop_tokens):
                self.stopped = True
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
