"""Turns a reply's tokens into its reasoning, answer and calls, and looks for stop strings.

    tokens ─ Detokenizer ─ ReplyParser ─┬─ reasoning
                                        ├─ tool calls
                                        └─ answer ─ StopFinder

Stop strings apply to the answer, not to reasoning or tool calls. The exceptions are those that
contain a marker, such as `</think>`, or are a special token: they apply anywhere.
"""

from collections.abc import Sequence
from typing import Any

from tidar_jax.errors import UsageError
from tidar_jax.text.detokenizer import Detokenizer, StopFinder
from tidar_jax.text.harmony import HarmonyParser
from tidar_jax.text.reply_parser import ALL_MARKERS, Parts, ReplyForm, ReplyParser, invalid
from tidar_jax.text.tokenizer import Tokenizer


class ReplyReader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        form: ReplyForm | None,
        stops: Sequence[str],
        *,
        continues: bool,
        min_tokens: int,
        ignore_eos: bool,
        call_id_seed: bytes,
    ) -> None:
        def is_hidden(text: str) -> bool:
            token = tokenizer.backend.token_to_id(text)
            return token is not None and not tokenizer.decode([token])

        self._form = form = form or ReplyForm()
        self._parser = (HarmonyParser if form.channels else ReplyParser)(form, call_id_seed)
        by_name = form.channels.tokens if form.channels else {}
        self._channel_markers = {token: marker for marker, token in by_name.items()}
        markers = [*form.thinking[:2]] if form.thinking else []
        self._hidden = list(filter(is_hidden, markers)) if form.keeps_reasoning_in_text else []
        markers = [*(ALL_MARKERS if form.has_grammar else markers), *by_name]
        anywhere = [
            stop
            for stop in stops
            if not (form.thinking or form.calls or form.channels)
            or is_hidden(stop)
            or any(m in stop for m in markers)
        ]
        self._detokenizer = Detokenizer(
            tokenizer, anywhere, continues=continues, markers=markers, min_tokens=min_tokens
        )
        self._answer_stops = StopFinder([stop for stop in stops if stop not in anywhere])
        self._min_tokens_left, self._answer = min_tokens, ""
        self._ignore_eos, self._has_ended = ignore_eos, False

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply."""
        return self._answer_stops.found or self._detokenizer.stop_string

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None or self._has_ended

    @property
    def pieces(self) -> list[str]:
        """The text that each token so far has completed, before any of it is left out."""
        return self._detokenizer.pieces

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self._parser.calls

    @property
    def reasoning(self) -> str | None:
        return None if self._form.keeps_reasoning_in_text else self._parser.reasoning

    def read(self, token_ids: list[int], *, last: bool) -> tuple[Parts, int]:
        """Returns the new parts and the tokens consumed: all, or up to the end of a stop string."""
        parts, taken = Parts(), 0
        while taken < len(token_ids) and not self.stopped:
            count = 1 if self._answer_stops.stops or self._channel_markers else len(token_ids)
            marker = self._channel_markers.get(token_ids[taken], "")
            taken += self._detokenizer.feed(token_ids[taken : taken + count])
            self._min_tokens_left -= count
            self._parse(parts, last=self._detokenizer.stopped, marker=marker)
        if last and not self.stopped:
            self._parse(parts, last=True)
        for marker in self._hidden:
            parts.text = parts.text.replace(marker, "")
        self._answer += parts.text if self._form.answer else ""
        return parts, taken

    def check_end(self) -> None:
        """Validates a reply that ended before its token limit. Raises a `UsageError` if invalid."""
        if self._parser.is_within_a_call:
            name = self._parser.calls[-1]["function"]["name"]
            cause = "a stop string" if self.stopped else "the end of the reply"
            raise UsageError(f"{cause} cut the model's call of {name} short")
        if self._form.answer and not self._parser.calls and not self.stopped:
            try:
                self._form.answer.check(self._answer, repeated_keys=True)
            except ValueError as error:
                raise invalid("the model's answer", error) from None

    def _parse(self, parts: Parts, *, last: bool, marker: str = "") -> None:
        text = self._detokenizer.take(last=last or bool(marker)).removesuffix(marker)
        new = self._parser.feed(text, last=last, marker=marker)
        self._has_ended = (
            self._parser.has_ended and self._min_tokens_left < 0 and not self._ignore_eos
        )
        self._answer_stops.add(new.text, may_stop=self._min_tokens_left < 0)
        ends_answer = last or self.stopped or bool(self._parser.calls)
        parts.text += new.before_answer + self._answer_stops.take(last=ends_answer)
        parts.reasoning += new.reasoning
        for piece in new.tool_calls:
            parts.add_to_call(piece)
