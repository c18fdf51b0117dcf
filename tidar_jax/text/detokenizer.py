"""Turns a reply into text as it comes, and finds stop strings anywhere within tokens and drafts."""

from collections.abc import Collection, Sequence

from tidar_jax.text.tokenizer import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class StopFinder:
    """Holds back any text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.stopped = stops, False
        self._held = ""

    def add(self, text: str, *, may_stop: bool, tentative: str = "") -> None:
        """`tentative` is searched too, but kept only if the text ends within it."""
        searched, self._held = len(self._held), self._held + text
        whole = self._held + tentative
        places = (whole.find(stop, max(searched - len(stop) + 1, 0)) for stop in self.stops)
        if may_stop and (found := [at for at in places if at >= 0]):
            self._held, self.stopped = whole[: min(found)], True

    def take(self, *, last: bool) -> str:
        """The text that is new and certain or, for the `last` time, all that is left."""
        longest = 0 if last else max(map(len, self.stops), default=0)
        starts = range(max(len(self._held) - longest, 0), len(self._held))
        doubtful = (at for at in starts if any(s.startswith(self._held[at:]) for s in self.stops))
        end = next(doubtful, len(self._held))
        text, self._held = self._held[:end], self._held[end:]
        return text


class Detokenizer:
    """Holds back half a character, and any text that may turn out to begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        *,
        continues: bool = False,
        markers: Collection[str] = (),
        min_tokens: int = 0,
    ) -> None:
        """A reply that `continues` a text keeps its first space. `markers` are the special tokens
        that stay in the text. No stop string counts that ends in the first `min_tokens`."""
        self.tokenizer, self._finder, self._markers = tokenizer, StopFinder(stops), markers
        self._unstoppable = min_tokens
        self.stopped = False
        # Special tokens are no part of the text, so a stop string that is one is matched by id.
        self._stop_tokens = {
            token
            for token in map(tokenizer.backend.token_to_id, stops)
            if token is not None and not tokenizer.decode_with([token], markers)
        }
        # A token's spelling may depend on the one before, so the last piece stays as context.
        self._context = tokenizer.some_text if continues else []
        self._pending: list[int] = []

    def feed(self, token_ids: list[int]) -> int:
        """Returns how many it took: all, or those up to the one that completes a stop string."""
        for count, token in enumerate(token_ids, 1):
            self._pending.append(token)
            # The pending tokens join the text once they end on a whole character.
            piece = unsettled = self._spell()
            if piece and not piece.endswith(INCOMPLETE):
                self._context, self._pending, unsettled = self._pending, [], ""
            self._unstoppable -= 1
            may_stop, tentative = self._unstoppable < 0, unsettled.rstrip(INCOMPLETE)
            self._finder.add("" if unsettled else piece, may_stop=may_stop, tentative=tentative)
            if self._finder.stopped:
                self._pending = []
            if self._finder.stopped or (may_stop and token in self._stop_tokens):
                self.stopped = True
                return count
        return len(token_ids)

    def take(self, *, last: bool = False) -> str:
        """The text that is new and certain or, for the `last` time, all that is left."""
        return self._finder.take(last=last) + (self._spell() if last else "")

    def _spell(self) -> str:
        before, whole = (
            self.tokenizer.decode_with(tokens, self._markers)
            for tokens in (self._context, self._context + self._pending)
        )
        return whole[len(before) :]
