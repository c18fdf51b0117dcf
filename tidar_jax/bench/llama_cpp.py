"""Drives llama.cpp through llama-cpp-python's C API, with or without speculative decoding."""

import functools
import operator
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from tidar_jax.errors import UsageError
from tidar_jax.kernels import native

PROMPT_CHUNK = 512
LOOKUP_TOKENS = 2
"""The value that llama-cpp-python recommends for a CPU."""
DRAFT_TOKENS, DRAFT_CONFIDENCE = 3, 0.75
Proposer = Callable[[list[int]], list[int]]
_SILENT = llama_cpp.llama_log_callback(lambda *_: None)


@functools.cache
def _model(path: Path) -> Any:
    llama_cpp.llama_log_set(_SILENT, None)
    llama_cpp.llama_backend_init()
    settings = llama_cpp.llama_model_default_params()
    if not (model := llama_cpp.llama_model_load_from_file(os.fsencode(path), settings)):
        raise UsageError(f"llama.cpp could not load {path}")
    return model


class LlamaCpp:
    def __init__(
        self, path: Path, context_len: int, *, flash_attention: bool = False, rows: int = 1
    ) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_batch = rows * (context_len + DRAFT_TOKENS + 1), PROMPT_CHUNK
        settings.n_seq_max = rows
        settings.n_threads = settings.n_threads_batch = native.thread_count()
        settings.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(_model(path), settings)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(_model(path))
        )
        self.batch = llama_cpp.llama_batch_init(PROMPT_CHUNK, 0, 1)
        self.cached: list[int] = []

    def steps(
        self, prompt: list[int], temperature: float, seed: int, propose: Proposer | None = None
    ) -> Iterator[list[int]]:
        """Yields the tokens of each pass. A draft is accepted if it equals the sampled token."""
        sampler, text, drafts = _sampler(temperature, seed), list(prompt), list[int]()
        self.cached = []
        try:
            while True:
                self.read(text + drafts, outputs=len(drafts) + 1)
                added = []
                for index, draft in enumerate([*drafts, None], -len(drafts) - 1):
                    added.append(llama_cpp.llama_sampler_sample(sampler, self.context, index))
                    if added[-1] != draft:
                        break
                yield added
                text += added
                drafts = propose(text) if propose else []
        finally:
            llama_cpp.llama_sampler_free(sampler)

    def together(
        self,
        prompts: list[list[int]],
        temperature: float,
        seed: int,
        ended: Callable[[list[int]], bool],
    ) -> Iterator[list[list[int]]]:
        """Decodes several sequences at once, with no drafts. Yields the replies after each pass."""
        sampler, replies = _sampler(temperature, seed), [list[int]() for _ in prompts]
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        try:
            for row, prompt in enumerate(prompts):
                self._decode(
                    [(row, at, token, at == len(prompt) - 1) for at, token in enumerate(prompt)]
                )
                replies[row].append(llama_cpp.llama_sampler_sample(sampler, self.context, -1))
            yield replies
            while rows := [row for row, reply in enumerate(replies) if not ended(reply)]:
                self._decode(
                    [(r, len(prompts[r]) + len(replies[r]) - 1, replies[r][-1], True) for r in rows]
                )
                for index, row in enumerate(rows):
                    replies[row].append(
                        llama_cpp.llama_sampler_sample(sampler, self.context, index)
                    )
                yield replies
        finally:
            llama_cpp.llama_sampler_free(sampler)

    def propose(self, text: list[int]) -> list[int]:
        """Acts as a draft model: returns its most likely tokens while it is confident of them."""
        drafts: list[int] = []
        while len(drafts) < DRAFT_TOKENS:
            self.read(text + drafts)
            logits = self.last_logits()
            if np.exp(logits - logits.max()).sum() > 1 / DRAFT_CONFIDENCE:
                break
            drafts.append(int(logits.argmax()))
        return drafts

    def last_logits(self) -> np.ndarray:
        logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return np.ctypeslib.as_array(logits, (self.vocab_size,))

    def read(self, text: list[int], outputs: int = 1) -> None:
        """Evaluates `text` after its cached prefix, with logits for the last `outputs` tokens."""
        kept = [*map(operator.eq, self.cached, text[:-outputs]), False].index(False)
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, kept, -1)
        self._decode(
            [(0, at, text[at], at >= len(text) - outputs) for at in range(kept, len(text))]
        )
        self.cached = text

    def _decode(self, tokens: list[tuple[int, int, int, bool]]) -> None:
        """Evaluates tuples of sequence, position, token id, and whether logits are wanted."""
        for start in range(0, len(tokens), PROMPT_CHUNK):
            batch, part = self.batch, tokens[start : start + PROMPT_CHUNK]
            batch.n_tokens = len(part)
            for index, (row, position, token, scored) in enumerate(part):
                batch.token[index], batch.pos[index], batch.logits[index] = token, position, scored
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
            if llama_cpp.llama_decode(self.context, batch):
                raise RuntimeError("llama.cpp failed to decode")


def prompt_lookup(text: list[int]) -> list[int]:
    lookup = LlamaPromptLookupDecoding(num_pred_tokens=LOOKUP_TOKENS)
    return lookup(np.array(text, np.intc)).tolist()


def _sampler(temperature: float, seed: int) -> Any:
    if not temperature:
        return llama_cpp.llama_sampler_init_greedy()
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_temp(temperature))
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_dist(seed % 2**31))
    return chain
