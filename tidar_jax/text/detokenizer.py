"""Turns a reply into text as it comes, and finds stop strings anywhere within tokens and drafts."""

from collections.abc import Collection, Sequence

from tidar_jax.text.tokenizer import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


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
        self.tokenizer, self.stops, self._markers = tokenizer, stops, markers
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
        self._held = ""

    def feed(self, token_ids: list[int]) -> int:
        """Returns how many it took: all, or those up to the one that completes a stop string."""
        for count, token in enumerate(token_ids, 1):
            self._pending.append(token)
            searched, unsettled = len(self._held), self._settle()
            self._unstoppable -= 1
            if self._unstoppable >= 0:
                continue
            text = self._held + unsettled.rstrip(INCOMPLETE)
            places = (text.find(stop, max(searched - len(stop) + 1, 0)) for stop in self.stops)
            found = [at for at in places if at >= 0]
            if found or token in self._stop_tokens:
                self._held = text[: min(found)] if found else self._held + unsettled
                self._pending, self.stopped = [], True
                return count
        return len(token_ids)

    def take(self, *, last: bool = False) -> str:
        """The text that is new and certain or, for the `last` time, all that is left."""
        if last:
            return self._held + self._spell()
        longest = max(map(len, self.stops), default=0)
        starts = range(max(len(self._held) - longest, 0), len(self._held))
        doubtful = (at for at in starts if any(s.startswith(self._held[at:]) for s in self.stops))
        end = next(doubtful, len(self._held))
        text, self._held = self._held[:end], self._held[end:]
        return text

    def _spell(self) -> str:
        before, whole = (
            self.tokenizer.decode_with(tokens, self._markers)
            for tokens in (self._context, self._context + self._pending)
        )
        return whole[len(before) :]

    def _settle(self) -> str:
        """Moves the pending tokens into the text if they end on a whole character. Else returns
        what they spell so far."""
        piece = self._spell()
        if not piece or piece.endswith(INCOMPLETE):
            return piece
        self._held, self._context, self._pending = self._held + piece, self._pending, []
        return ""
