"""The drafter recipe: a frozen backbone answers prompts, and only the masks learn from that."""

import dataclasses
import functools
import hashlib
import logging
import math
from pathlib import Path

import filelock
import jax
import numpy as np
from jax.sharding import Mesh

from tidar_jax import files, hosts
from tidar_jax.checkpoints.drafters import drafter_file, matching, model_card
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.engine.loading.model import Model, place
from tidar_jax.errors import UsageError
from tidar_jax.model import sharding
from tidar_jax.model.config import DrafterConfig
from tidar_jax.model.host_weights import mean_mask, shortlist_weights
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.answers import Answer, write_answers
from tidar_jax.training.distillation.given_answers import read_answers
from tidar_jax.training.distillation.prompts import read_prompt_file
from tidar_jax.training.distillation.states import AnswerRows, StateRows, StateStore, keeping_states
from tidar_jax.training.evaluation import held_out
from tidar_jax.training.recipes.recipe import Part, Recipe, build_module
from tidar_jax.training.run_folder import migration
from tidar_jax.training.run_folder.folder import (
    ANSWERS,
    STATES,
    UPLOAD,
    RunFolder,
)

log = logging.getLogger(__name__)
SHAPE = ("mask_embeddings", "entry_layer", "adapter_rank", "head_width", "shift", "dflash")


def prepare(config: TrainConfig, run: RunFolder) -> Recipe:
    source = config.model.pretrained
    assert source is not None
    stored = dataclasses.replace(read_model(source), drafter=None)
    module = build_module(config, stored.config)
    drafting, start = module.drafting, _starting_drafter(config, module.drafting)
    answers = read_answers(stored, config) if config.answers.given else None
    prompts = None if answers else read_prompt_file(stored, config)
    kept = held_out.for_training(config, stored.tokenizer, stored.config)
    if prompts:
        migration.set_aside_outdated_answers(run, prompts)
    if run.is_in_bucket and jax.process_count() > 1 and not answers:
        _require_answers(run, config.answers.count if prompts is None else len(prompts))
    run.start(stored.tokenizer, {})

    # Of the hosts or branches that share these files, the first to come here writes them.
    home, writer = run.answers_home, functools.cache(lambda: place_writer(stored, module, config))
    with filelock.FileLock(home / "answers.lock"):
        store = state_store(stored, module, config, home)
        take = store.take if store else None
        answers = answers or write_answers(stored, writer, prompts, config, home / ANSWERS, take)
        seq_len = config.data.seq_len
        rows = StateRows(answers, seq_len, store, writer) if store else AnswerRows(answers, seq_len)
    run.upload()
    digest = hashlib.sha256(b"".join(answer.tokens.tobytes() for answer in answers)).hexdigest()

    given = {"backbone": stored.backbone}
    if start:
        given["drafter"] = start.weights
    elif not drafting.entry_layer:
        given["drafter"] = {"masks": mean_mask(stored.backbone, drafting.mask_embeddings)}
    shortlist = _frequent_tokens(answers, stored.config.vocab_size, drafting, start)
    if shortlist is not None:
        given["shortlist"] = shortlist_weights(stored.backbone, shortlist)

    folder = Path(source).expanduser()
    backbone = str(folder.resolve()) if folder.exists() else source
    described = matching.file_for(stored, StoredDrafter(drafting, {}), backbone)

    def write_drafter(drafting: DrafterConfig, weights: Weights) -> None:
        drafter = StoredDrafter(drafting, hosts.fetch(weights["drafter"]), shortlist)
        if hosts.is_primary():
            contents = described._replace(drafter=drafter)
            drafter_file.write(run.path / drafter_file.FILE_NAME, contents)
            model_card.write_folder(run.path / UPLOAD, contents)

    read_from = config.answers.given or config.data.train or ()
    data = {name: [Part(ANSWERS, rows, 1.0, digest, read_from)] for name in config.stages}
    return Recipe(module, data, kept, given, write_drafter, described.fingerprint)


def _require_answers(run: RunFolder, count: int) -> None:
    """Hosts share no lock in a bucket, and each would write answers of its own."""
    if len(files.read_log(run.answers_home / ANSWERS)) < count:
        raise UsageError("first write the answers on one host, with --prepare-only")


def decoding_mesh(stored: StoredModel, config: TrainConfig) -> Mesh | None:
    """If training splits the backbone, then so do this host's devices, by heads."""
    devices = jax.local_devices()
    parts = math.gcd(len(devices), stored.config.kv_heads)
    if parts == 1 or config.mesh.fsdp * config.mesh.tensor == 1 or config.answers.store_states:
        return None
    return sharding.make_mesh(1, parts, devices[:parts])


def place_writer(stored: StoredModel, module: Transformer, config: TrainConfig) -> Model:
    """The backbone, ready to write answers."""
    model = place(stored, module.dtype, decoding_mesh(stored, config), config.answers.quantize)
    copy = f"A copy in {config.answers.quantize}" if config.answers.quantize else "The model"
    log.info("%s writes the answers, on %s", copy, model.compute_path)
    entry_layer = module.drafting.entry_layer
    return keeping_states(model, entry_layer) if config.answers.store_states else model


def state_store(
    stored: StoredModel, module: Transformer, config: TrainConfig, home: Path
) -> StateStore | None:
    if not (answers := config.answers).store_states:
        return None
    weights, budget = f"{stored.fingerprint()} {answers.quantize}", answers.state_budget_gb * 1e9
    return StateStore(home / STATES, module, weights, int(budget))


def _starting_drafter(config: TrainConfig, drafting: DrafterConfig) -> StoredDrafter | None:
    if not config.drafter.start:
        return None
    start = read_model(str(config.model.pretrained), config.drafter.start).drafter
    assert start is not None
    for name in SHAPE:
        if (own := getattr(start.config, name)) != (wanted := getattr(drafting, name)):
            raise UsageError(f"drafter.start has the {name} {own}, and this config gives {wanted}")
    return start


def _frequent_tokens(
    answers: list[Answer], vocab_size: int, drafting: DrafterConfig, start: StoredDrafter | None
) -> np.ndarray | None:
    """The shortlist. Ties go to the one that it starts from, and then to the lower id, which in a
    BPE vocabulary is the commoner token."""
    if not drafting.shortlist_size:
        return None
    counts = np.bincount(np.concatenate([answer.tokens for answer in answers]), None, vocab_size)
    if start and start.shortlist is not None:
        counts = counts + 1.5 * np.isin(np.arange(vocab_size), start.shortlist)
    return np.sort(np.argsort(-counts, kind="stable")[: drafting.shortlist_size]).astype(np.int32)
