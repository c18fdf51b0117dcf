"""Formats log-probabilities in the three shapes that clients read. Tokens keep leading spaces."""

import functools
from collections.abc import Sequence
from typing import Any

from tidar_jax.engine.reply import TokenLogprob
from tidar_jax.text.detokenizer import INCOMPLETE, Detokenizer
from tidar_jax.text.token_bytes import token_bytes
from tidar_jax.text.tokenizer import Tokenizer


class LogprobsWriter:
    """Formats the log-probabilities of one choice, all at once or chunk by chunk."""

    def __init__(self, tokenizer: Tokenizer, continues: bool = True) -> None:
        self._tokenizer, self._continues, self._offset = tokenizer, continues, 0
        self._unwritten: list[tuple[int, TokenLogprob | None, int]] = []
        """The tokens not yet sent, each with its scores and its offset in the choice's text."""

    def echo(self, text: str, scored: Sequence[tuple[int, TokenLogprob | None]]) -> None:
        """Prepends the prompt. A special token moves the offset only if it is in the text."""
        spelled = {name for token, _ in scored if (name := self._text(token)) in text}
        self._place(scored, Detokenizer(self._tokenizer, [], markers=spelled))
        self._offset = len(text)

    def for_chat(self, scored: Sequence[tuple[int, TokenLogprob]]) -> dict[str, Any]:
        content = [
            self._entry(token, scores) | {"top_logprobs": [self._entry(*other) for other in top]}
            for token, (scores, top) in scored
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, scored: Sequence[tuple[int, TokenLogprob | None]]) -> dict[str, Any]:
        if scored:
            self._place(scored, self._detokenizer)
        placed, self._unwritten = self._unwritten, []
        return {
            "tokens": [self._text(token) for token, _, _ in placed],
            "token_logprobs": [scores and scores.logprob for _, scores, _ in placed],
            "top_logprobs": [
                scores and self._by_text(token, scores) for token, scores, _ in placed
            ],
            "text_offset": [offset for _, _, offset in placed],
        }

    def for_prompt(self, prompt: list[int], scored: Sequence[TokenLogprob | None]) -> list[Any]:
        """vLLM's `prompt_logprobs` format, except that a token outside the top ones has no rank."""

        def by_id(token: int, scores: TokenLogprob) -> dict[int, Any]:
            ranks = {other: rank for rank, (other, _) in enumerate(scores.top, 1)}
            return {
                at: {"logprob": value, "rank": ranks.get(at), "decoded_token": self._text(at)}
                for at, value in [(token, scores.logprob), *scores.top]
            }

        return [
            scores and by_id(token, scores) for token, scores in zip(prompt, scored, strict=True)
        ]

    @functools.cached_property
    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(self._tokenizer, [], continues=self._continues)

    def _place(
        self, scored: Sequence[tuple[int, TokenLogprob | None]], detokenizer: Detokenizer
    ) -> None:
        for token, scores in scored:
            self._unwritten.append((token, scores, self._offset))
            detokenizer.feed([token])
            self._offset += len(detokenizer.take())

    def _by_text(self, token: int, scores: TokenLogprob) -> dict[str, float]:
        """The top log-probabilities by token text.

        All partial characters decode to the same text, so such alternatives are written as bytes,
        as OpenAI does.
        """
        found: dict[str, float] = {}
        for other, value in [*scores.top, (token, scores.logprob)]:
            if INCOMPLETE in (text := self._text(other)) and other != token:
                text = "bytes:" + "".join(
                    f"\\x{b:02x}" for b in token_bytes(self._tokenizer, other)
                )
            found.setdefault(text, value)
        return found

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        exact = list(token_bytes(self._tokenizer, token))
        return {"token": self._text(token), "logprob": logprob, "bytes": exact}

    def _text(self, token: int) -> str:
        return self._tokenizer.decode_continuation([token], special_tokens=True)
