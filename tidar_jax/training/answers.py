"""The text that a drafter learns from: the backbone's own answers, kept in the run folder."""

import functools
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tidar_jax import files
from tidar_jax.data import cache, sources
from tidar_jax.data.encoding import tokenizer_facts, undated
from tidar_jax.engine.decode import as_finished, decode
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.requests import PromptTooLongError, encode, make_request
from tidar_jax.errors import UsageError
from tidar_jax.model.cache import Pool
from tidar_jax.progress import progress
from tidar_jax.training.config import TrainConfig

log = logging.getLogger(__name__)
INVENTED_QUESTION_LEN, INVENTED_OPENING_LEN = 40, 12
USUAL_EMPTY_SHARE = 0.1


class Answer(NamedTuple):
    tokens: np.ndarray
    """The prompt and then the reply."""
    prompt_len: int


def read_prompt_file(model: Model, config: TrainConfig) -> list[list[int]] | None:
    """The first prompts of `data.train` that leave room for an answer, or None without a file."""
    if (mixture := config.data.train) is None:
        return None
    room, tokenizer = config.data.seq_len - config.answers.max_new_tokens, undated(model.tokenizer)
    shares, held_out = sources.shares(mixture, config.answers.count), config.data.held_out

    def read() -> tuple[list[list[int]], int]:
        prompts: list[list[int]] = []
        too_long = 0
        for source, share in zip(mixture, shares, strict=True):
            enough = len(prompts) + share
            for where, _, prompt in sources.not_held_out(sources.read_prompts(source), held_out):
                try:
                    prompts.append(encode(prompt, tokenizer, model.params.config, room).tolist())
                except PromptTooLongError:
                    too_long += 1
                except UsageError as error:
                    raise UsageError(f"{where}: {error}") from None
                if len(prompts) == enough:
                    break
        return prompts, too_long

    facts = [tokenizer_facts(tokenizer), model.params.config.vocab_size, room, shares, held_out]
    prompts, too_long = cache.remembered(mixture, ["prompts", *facts], read)
    problem = f"over the {room} tokens that data.seq_len leaves beside answers.max_new_tokens"
    if not prompts:
        raise UsageError(f"every prompt in data.train is {problem}")
    if too_long:
        log.warning("Skipped %d prompts %s", too_long, problem)
    if len(prompts) < config.answers.count:
        log.info("data.train gives %d of the %d prompts wanted", len(prompts), config.answers.count)
    return prompts


def write_answers(
    model: Model,
    prompts: list[list[int]] | None,
    config: TrainConfig,
    path: Path,
    on_answer: Callable[[int, np.ndarray, Pool], None] | None = None,
) -> list[Answer]:
    """Answers the prompts that `path` has no answer to yet, appending each as it ends.

    `on_answer` gets the index, the tokens and the cache of each new one.
    """
    rows, backbone = files.read_log(path), model.fingerprint[:16]
    count = config.answers.count if prompts is None else len(prompts)
    for row in rows:
        if row["backbone"] != backbone:
            raise UsageError(
                f"the weights of {config.model.pretrained} have changed since they wrote {path}; "
                "give another --run-dir"
            )
        if prompts and row["index"] < count and row["prompt"] != prompts[row["index"]]:
            raise UsageError(
                f"data.train has changed: prompt {row['index'] + 1} is not the one answered in "
                f"{path}; put it back, or give another --run-dir"
            )
    files.write_log(path, rows)
    if missing := sorted(set(range(count)) - {row["index"] for row in rows}):
        asked = [prompts[i] for i in missing] if prompts else _invent(model, config, missing)
        requests = [
            make_request(model, prompt, _options(config, index), config.seed + index)
            for index, prompt in zip(missing, asked, strict=True)
        ]
        caches: dict[int, Pool] = {}
        for at, request in enumerate(requests if on_answer else ()):
            requests[at] = replace(request, receive_cache=functools.partial(caches.__setitem__, at))
        finished = as_finished(model, requests)
        with files.writing(path), path.open("a", buffering=1) as file:
            for at, reply in progress(finished, "Answering", count, initial=len(rows), smoothing=0):
                if on_answer:
                    tokens = np.array(asked[at] + reply.token_ids, np.int32)
                    on_answer(missing[at], tokens, caches.pop(at))
                rows.append({"index": missing[at], "prompt": asked[at], "reply": reply.token_ids})
                file.write(json.dumps(rows[-1] | {"backbone": backbone}) + "\n")
    rows = sorted(rows, key=lambda row: row["index"])[:count]
    if (empty := sum(len(row["reply"]) <= 1 for row in rows)) > USUAL_EMPTY_SHARE * count:
        advice = "a `prompt` is raw text, so give a chat model rows of `messages`"
        log.warning("%d of %d answers end at once, and teach nothing; %s", empty, count, advice)
    return [Answer(np.array(r["prompt"] + r["reply"], np.int32), len(r["prompt"])) for r in rows]


def _options(config: TrainConfig, index: int) -> DecodeOptions:
    """The sampled answers are spread evenly, and so are the same ones at any count."""
    answers = config.answers
    sampled = int((index + 1) * answers.sampled_share) > int(index * answers.sampled_share)
    temperature = answers.temperature if sampled else 0
    return DecodeOptions(mode="ar", max_new_tokens=answers.max_new_tokens, temperature=temperature)


def _invent(model: Model, config: TrainConfig, indices: list[int]) -> list[list[int]]:
    """Has the model write prompts: a chat model goes on from an empty user turn, and any other
    from its start token or, if it has none, from a random token."""
    log.info("No data.train: the model writes %d prompts of its own", len(indices))
    tokenizer, backbone = undated(model.tokenizer), model.params.config
    before, after = tokenizer.encode("") if tokenizer else [], []
    longest = INVENTED_OPENING_LEN
    if tokenizer and tokenizer.chat_template:
        halves = tokenizer.render_chat([{"role": "user", "content": "\0"}]).split("\0", 1)
        before, after = tokenizer.encode_all(halves, add_special_tokens=False)
        longest = INVENTED_QUESTION_LEN
    anywhere = np.random.default_rng(config.seed).integers(
        backbone.vocab_size, size=max(indices) + 1
    )
    starts = [before or [int(anywhere[index])] for index in indices]

    room = config.data.seq_len - config.answers.max_new_tokens - len(starts[0]) - len(after)
    if room < 1:
        raise UsageError("data.seq_len leaves no room for a prompt beside answers.max_new_tokens")
    seeds = [config.seed - 1 - index for index in indices]  # no noise in common with the answers
    written = decode(
        model,
        starts,
        mode="ar",
        max_new_tokens=min(longest, room),
        temperature=1,
        top_p=0.95,
        seed=seeds,
    )
    return [
        start + [token for token in text.token_ids if token not in backbone.end_tokens] + after
        for start, text in zip(starts, written, strict=True)
    ]
