"""`--trace`: a reply in the terminal, with each token marked by where it came from."""

import os
import re
from collections.abc import Iterator

from tidar_jax.engine.reply import Chunk
from tidar_jax.text.detokenizer import Detokenizer
from tidar_jax.text.tokenizer import Tokenizer

COLOURS = {
    "anchor": "\033[34m{}\033[0m",
    "accepted": "\033[32m{}\033[0m",
    "rejected": "\033[9;31m{}\033[0m",
}
BRACKETS = {"anchor": "{}", "accepted": "[+{}+]", "rejected": "[-{}-]"}
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escapes the control characters that a terminal would interpret."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class Trace:
    """Marks tokens as anchors (sampled by AR), accepted drafts or rejected drafts.

    In diffusion mode, every token is shown as an anchor.
    """

    def __init__(self, tokenizer: Tokenizer, continues: bool = False) -> None:
        self.tokenizer, self.detokenizer = (
            tokenizer,
            Detokenizer(tokenizer, [], continues=continues),
        )
        self.styles = BRACKETS if os.environ.get("NO_COLOR") else COLOURS

    def legend(self) -> str:
        return " ".join(style.format(kind) for kind, style in self.styles.items())

    def show(self, chunk: Chunk) -> str:
        return "".join(
            self.styles[kind].format(printable(text)) for kind, text in self._parts(chunk) if text
        )

    def _parts(self, chunk: Chunk) -> Iterator[tuple[str, str]]:
        """Yields a step's accepted drafts, then its rejected drafts, then the new anchor."""
        for slot, token in enumerate(chunk.token_ids):
            accepted = chunk.drafts[slot : slot + 1] == [token]
            if not accepted:
                rejected = self.tokenizer.decode(chunk.drafts[slot:], special_tokens=True)
                yield "rejected", rejected.replace("\n", "\\n")
            self.detokenizer.feed([token])
            last = bool(chunk.completion) and slot + 1 == len(chunk.token_ids)
            yield "accepted" if accepted else "anchor", self.detokenizer.take(last=last)
