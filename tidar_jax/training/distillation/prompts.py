"""The prompts that a drafter learns on: a file's, or those that the model writes for itself."""

import functools
import importlib.resources
import logging
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.data import cache, sources
from tidar_jax.data.documents import Document
from tidar_jax.data.encoding import for_chat, tokenizer_facts, undated
from tidar_jax.data.reading import Reading, in_words
from tidar_jax.engine.requests import PromptTooLongError, encode
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.training.config.schema import TrainConfig

log = logging.getLogger(__name__)
QUESTION_LEN, PASSAGE_LEN, TEXT_OPENING_LEN = 32, 64, 12
"""The most tokens that the model adds: to a question, to one that quotes a text, and to a text."""
SAMPLING: dict[str, Any] = {"mode": "ar", "temperature": 1, "top_p": 0.95}
"""How it writes them."""


class Unwritten(NamedTuple):
    """A prompt of which the model writes the middle."""

    before: list[int]
    after: list[int]
    longest: int
    control_tokens: Container[int] = ()
    """Only the template writes these, so they are left out of the middle."""

    def completed(self, written: list[int], end_tokens: tuple[int, ...]) -> list[int]:
        words = [t for t in written if t not in end_tokens and t not in self.control_tokens]
        return self.before + words + self.after


Prompt = list[int] | Unwritten


def tokens_of(
    prompt: Document,
    tokenizer: Tokenizer | None,
    backbone: BackboneConfig,
    room: int,
) -> list[int] | None:
    """None if it has more than `room`."""
    try:
        content, tokenizer = prompt.content, undated(tokenizer and for_chat(tokenizer))
        if tokenizer and prompt.tools:  # a data set's tools need not follow the rules of a request
            content = tokenizer.encode_chat(content, tools=prompt.tools)
        return encode(content, tokenizer, backbone, room).tolist()
    except PromptTooLongError:
        return None
    except UsageError as error:
        raise UsageError(f"{prompt.where}: {error}") from None


def read_prompt_file(model: StoredModel, config: TrainConfig) -> list[list[int]] | None:
    """The first prompts of `data.train` that leave room for an answer, or None without a file."""
    if (mixture := config.data.train) is None:
        return None
    room, tokenizer = config.data.seq_len - config.answers.max_new_tokens, model.tokenizer
    shares, held_out = sources.shares(mixture, config.answers.count), config.data.held_out

    def read() -> tuple[Any, ...]:
        prompts: list[list[int]] = []
        too_long, reading = 0, Reading()
        for source, share in zip(mixture, shares, strict=True):
            enough, documents = len(prompts) + share, sources.read_prompts(source, reading)
            for document in sources.not_held_out(documents, held_out, reading):
                if tokens := tokens_of(document, tokenizer, model.config, room):
                    prompts.append(tokens)
                else:
                    too_long += 1
                if len(prompts) == enough:
                    break
        return prompts, too_long, reading.left_out

    facts = [tokenizer_facts(tokenizer), model.config.vocab_size, room, shares, held_out]
    prompts, too_long, left_out = cache.remembered(mixture, ["prompts", *facts], read)
    if left_out:
        log.info("data.train: %s", in_words(left_out))
    problem = f"over the {room} tokens that data.seq_len leaves beside answers.max_new_tokens"
    if not prompts:
        raise UsageError(f"every prompt in data.train is {problem}")
    if too_long:
        log.warning("Skipped %d prompts %s", too_long, problem)
    if len(prompts) < config.answers.count:
        log.info("data.train gives %d of the %d prompts wanted", len(prompts), config.answers.count)
    return prompts


def unwritten(
    tokenizer: Tokenizer | None, backbone: BackboneConfig, room: int, seed: int, index: int
) -> Unwritten:
    """A chat model goes on from the opening of a user's turn, which makes its prompts vary. Any
    other goes on from its start token or, if it has none, from a random token."""
    before, after, longest = tokenizer.encode("") if tokenizer else [], [], TEXT_OPENING_LEN
    control_tokens: Container[int] = ()
    if (tokenizer := undated(tokenizer)) and tokenizer.chat_template:
        opening = _openings()[index % len(_openings())]
        start, end = tokenizer.render_chat([{"role": "user", "content": "\0"}]).split("\0", 1)
        texts = [start + opening, start, end]
        opened, before, after = tokenizer.encode_all(texts, add_special_tokens=False)
        before = opened if len(opened) + len(after) < room else before
        longest = PASSAGE_LEN if "\n" in opening else QUESTION_LEN
        control_tokens = tokenizer.control_tokens.by_id
    before = before or [int(np.random.default_rng([seed, index]).integers(backbone.vocab_size))]
    if (left := room - len(before) - len(after)) < 1:
        raise UsageError("data.seq_len leaves no room for a prompt beside answers.max_new_tokens")
    return Unwritten(before, after, min(longest, left), control_tokens)


@functools.cache
def _openings() -> list[str]:
    """Shuffled, so that any few in a row are of several kinds."""
    text = importlib.resources.files("tidar_jax.data").joinpath("openings.txt").read_text("utf-8")
    lines = [line.replace("\\n", "\n") for line in text.splitlines()]
    return [lines[index] for index in np.random.default_rng(0).permutation(len(lines))]
