"""The paper's recipe: every weight trains, from scratch or from a pretrained model."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tidar_jax.checkpoints.huggingface import hub
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.data import prepared, sources
from tidar_jax.data.documents import Document
from tidar_jax.data.encoding import for_chat, turn_end
from tidar_jax.errors import UsageError
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.text.conversation import plain_turn
from tidar_jax.text.tokenizer import Tokenizer, read_tokenizer, train_tokenizer
from tidar_jax.training.config.schema import DataSection, TrainConfig
from tidar_jax.training.evaluation import held_out
from tidar_jax.training.recipes.recipe import Part, Recipe, build_module
from tidar_jax.training.run_folder.folder import RunFolder

log = logging.getLogger(__name__)
TOKENIZER_SAMPLE = 30_000_000
"""A new tokenizer learns from the first characters of the first stage's data."""


class Start(NamedTuple):
    module: Transformer
    tokenizer: Tokenizer
    given: Weights
    source: StoredModel | None


def prepare(config: TrainConfig, run: RunFolder) -> Recipe:
    module, tokenizer, given, source = starting_model(config, run.saved_tokenizer)
    kept = held_out.for_training(config, for_chat(tokenizer), module.config)
    ends = module.config.end_tokens
    packed = functools.cache(lambda data: list(_pack(data, tokenizer, list(ends[:1]))))
    data = {phase.name: packed(phase.data) for phase in config.timeline()}
    for part in {part.name: part for parts in data.values() for part in parts}.values():
        prepared.log_counts(part.counts or {})
    if any(part.has_chats for parts in data.values() for part in parts):
        if not tokenizer.chat_template:
            log.info("The model has no chat template, so it learns a plain one")
            tokenizer = for_chat(tokenizer)
        if (closing := turn_end(tokenizer)) is not None and closing not in ends:
            name = tokenizer.backend.id_to_token(closing)
            log.info("%s closes the assistant's turns, so it becomes an end token", name)
            backbone = dataclasses.replace(module.config, end_tokens=(*ends, closing))
            module = module.clone(config=backbone)
    run.start(tokenizer, source.published if source else {})
    return Recipe(module, data, kept, given, fingerprint=source.fingerprint() if source else None)


def starting_model(
    config: TrainConfig,
    saved_tokenizer: Callable[[], Tokenizer | None] = lambda: None,
) -> Start:
    given, stored = Weights(), None
    if config.model.pretrained:
        stored = read_model(config.model.pretrained)
        tokenizer = _required(stored.tokenizer, config.model.pretrained)
        module, drafter = _with_stored_drafter(build_module(config, stored.config), stored)
        given = {"backbone": stored.backbone, "drafter": drafter}
    else:
        tokenizer = saved_tokenizer() or _new_tokenizer(config, config.timeline()[0].data)
        end = tokenizer.eos_token_id
        module = build_module(config, config.model.new_backbone(() if end is None else (end,)))
    if (needed := tokenizer.backend.get_vocab_size()) > module.config.vocab_size:
        raise UsageError(f"the tokenizer has {needed} tokens, more than model.vocab_size")
    return Start(module, tokenizer, given, stored)


def _pack(data: DataSection, tokenizer: Tokenizer, end: list[int]) -> Iterator[Part]:
    assert data.train is not None
    caps: Sequence[int | None] = [None] * len(data.train)
    if data.max_tokens:
        caps = sources.shares(data.train, data.max_tokens)
    for source, cap in zip(data.train, caps, strict=True):
        cut = prepared.RowLimits(data.seq_len, cap, data.held_out)
        rows, digest, has_chats, counts = prepared.prepare(source, tokenizer, end, cut)
        facts = source.model_dump(exclude={"source", "weight"}) | cut._asdict()
        name = f"{source.source} ({', '.join(f'{k} {v}' for k, v in facts.items() if v)})"
        yield Part(name, rows, source.weight, digest, (source,), has_chats, counts)


def _new_tokenizer(config: TrainConfig, data: DataSection) -> Tokenizer:
    if name := config.model.tokenizer:
        folder = Path(name).expanduser()
        if not folder.exists():
            folder = hub.download(name, hub.TOKENIZER)
        return _required(read_tokenizer(folder), name)

    assert data.train is not None
    # A token is about four characters, and a cap on them is a cap on the download.
    size, sample = min(TOKENIZER_SAMPLE, 4 * (data.max_tokens or TOKENIZER_SAMPLE)), []
    for source, left in zip(data.train, sources.shares(data.train, size), strict=True):
        documents = sources.read_documents(source)
        for document in sources.not_held_out(documents, data.held_out):
            sample.append(_words_of(document))
            if (left := left - len(sample[-1])) <= 0:
                break
    return train_tokenizer(sample, config.model.vocab_size)


def _words_of(document: Document) -> str:
    if isinstance(document.content, str):
        return document.prompt + document.content
    return "\n".join(plain_turn(turn, document.where)["content"] for turn in document.content)


def _required(tokenizer: Tokenizer | None, model: str) -> Tokenizer:
    if tokenizer is None:
        raise UsageError(f"{model} has no tokenizer.json to read the data with")
    return tokenizer


def _with_stored_drafter(module: Transformer, stored: StoredModel) -> tuple[Transformer, Weights]:
    """Training continues from the model's drafter if that has the config's shape."""
    drafter = module.drafter
    if previous := stored.drafter:
        if previous.config.trained_for(1, revealed_blocks=False) == drafter:
            return module.clone(drafter=previous.config), previous.weights
        has_mask_token = previous.config.blocks_start_with_anchor and "masks" in previous.weights
        if has_mask_token and not drafter.entry_layer:
            log.info("Of the model's drafter, only the mask embedding is kept")
            return module, {"masks": previous.weights["masks"]}
        log.warning("The model's drafter has another shape than this config's; a new one starts")
    return module, drafter.initial_weights(stored.backbone)
