"""The drafter recipe: a drafter is trained on the replies that a frozen backbone generates."""

import dataclasses
import functools
import hashlib
import logging
import math
from dataclasses import replace
from pathlib import Path

import filelock
import jax
import numpy as np
from jax.sharding import Mesh

from tidar_jax import files, hosts
from tidar_jax.checkpoints.drafters import drafter_file, matching, model_card
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.drafters.lookup import StateReader
from tidar_jax.engine.loading.model import Model, place
from tidar_jax.errors import UsageError
from tidar_jax.model import sharding
from tidar_jax.model.drafter import Drafter
from tidar_jax.model.host_weights import shortlist_weights
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.generation import Example, generate_examples
from tidar_jax.training.distillation.given_examples import read_examples
from tidar_jax.training.distillation.prompts import read_prompt_file
from tidar_jax.training.distillation.states import (
    ExampleRows,
    StateRows,
    StateStore,
    keeping_states,
)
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
MAY_DIFFER_FROM_START = ("draft_len", "shortlist_size", "lookup_match", "acceptance")


def prepare(config: TrainConfig, run: RunFolder) -> Recipe:
    source = config.model.pretrained
    assert source is not None
    stored = dataclasses.replace(read_model(source), drafter=None)
    module = build_module(config, stored.config)
    drafter_config, start = module.drafter, _starting_drafter(config, module.drafter)
    examples = read_examples(stored, config) if config.answers.given else None
    prompts = None if examples else read_prompt_file(stored, config)
    kept = held_out.for_training(config, stored.tokenizer, stored.config)
    if prompts:
        migration.set_aside_outdated_answers(run, prompts)
    if run.is_in_bucket and jax.process_count() > 1 and not examples:
        _require_examples(run, config.answers.count if prompts is None else len(prompts))
    run.start(stored.tokenizer, {})

    # Of the hosts or branches that share these files, the first to get the lock writes them.
    home = run.answers_home
    generator = functools.cache(lambda: place_generator(stored, module, config))
    with filelock.FileLock(home / "answers.lock"):
        store = state_store(stored, module, config, home)
        take = store.take if store else None
        examples = examples or generate_examples(
            stored, generator, prompts, config, home / ANSWERS, take
        )
        seq_len = config.data.seq_len
        rows = (
            StateRows(examples, seq_len, store, generator)
            if store
            else ExampleRows(examples, seq_len)
        )
    run.upload()
    digest = hashlib.sha256(b"".join(example.tokens.tobytes() for example in examples)).hexdigest()

    initial = start.weights if start else drafter_config.initial_weights(stored.backbone)
    given = {"backbone": stored.backbone, "drafter": initial}
    shortlist = _frequent_tokens(examples, stored.config.vocab_size, drafter_config, start)
    if shortlist is not None:
        given["shortlist"] = shortlist_weights(stored.backbone, shortlist)

    folder = Path(source).expanduser()
    backbone = str(folder.resolve()) if folder.exists() else source
    described = matching.file_for(stored, StoredDrafter(drafter_config, {}), backbone)

    def write_drafter(drafter_config: Drafter, weights: Weights) -> None:
        drafter = StoredDrafter(drafter_config, hosts.fetch(weights["drafter"]), shortlist)
        if hosts.is_primary():
            contents = described._replace(drafter=drafter)
            drafter_file.write(run.path / drafter_file.FILE_NAME, contents)
            model_card.write_folder(run.path / UPLOAD, contents)

    read_from = config.answers.given or config.data.train or ()
    data = {name: [Part(ANSWERS, rows, 1.0, digest, read_from)] for name in config.stages}
    return Recipe(module, data, kept, given, write_drafter, described.fingerprint)


def _require_examples(run: RunFolder, count: int) -> None:
    """Hosts share no lock in a bucket, and each would generate different data."""
    if len(files.read_log(run.answers_home / ANSWERS)) < count:
        raise UsageError("first generate the data on one host, with --prepare-only")


def decoding_mesh(stored: StoredModel, config: TrainConfig) -> Mesh | None:
    """If training shards the backbone, generation shards it by heads over this host's devices."""
    devices = jax.local_devices()
    parts = math.gcd(len(devices), stored.config.kv_heads)
    if parts == 1 or config.mesh == sharding.MeshSection() or config.answers.store_states:
        return None
    return sharding.make_mesh(1, parts, devices[:parts])


def place_generator(stored: StoredModel, module: Transformer, config: TrainConfig) -> Model:
    """Places the backbone on the device, to generate distillation data."""
    if config.answers.store_states:  # stacked layers must be split at the entry layer
        entry_layer, tapped = module.drafter.entry_layer, module.drafter.tapped_layers
        reader = StateReader(1, lookup_match=1, entry_layer=entry_layer, layers=tapped)
        stored = replace(stored, drafter=StoredDrafter(reader, {}))
    model = place(stored, module.dtype, decoding_mesh(stored, config), config.answers.quantize)
    copy = f"A copy in {config.answers.quantize}" if config.answers.quantize else "The model"
    log.info("%s generates the data, on %s", copy, model.compute_path)
    return keeping_states(model) if config.answers.store_states else model


def state_store(
    stored: StoredModel, module: Transformer, config: TrainConfig, home: Path
) -> StateStore | None:
    if not (settings := config.answers).store_states:
        return None
    weights, budget = f"{stored.fingerprint()} {settings.quantize}", settings.state_budget_gb * 1e9
    return StateStore(home / STATES, module, weights, int(budget))


def _starting_drafter(config: TrainConfig, drafter: Drafter) -> StoredDrafter | None:
    if not config.drafter.start:
        return None
    start = read_model(str(config.model.pretrained), config.drafter.start).drafter
    assert start is not None
    found, wanted = ({"kind": one.kind} | one.to_json() for one in (start.config, drafter))
    for name in wanted:
        if name not in MAY_DIFFER_FROM_START and found[name] != wanted[name]:
            raise UsageError(
                f"drafter.start has the {name} {found[name]}, and this config gives {wanted[name]}"
            )
    return start


def _frequent_tokens(
    examples: list[Example], vocab_size: int, drafter: Drafter, start: StoredDrafter | None
) -> np.ndarray | None:
    """Chooses the shortlist. Ties go to tokens in the starting drafter's shortlist, and then to the
    lower id, which in a BPE vocabulary is the more frequent token."""
    if not drafter.shortlist_size:
        return None
    counts = np.bincount(np.concatenate([example.tokens for example in examples]), None, vocab_size)
    if start and start.shortlist is not None:
        counts = counts + 1.5 * np.isin(np.arange(vocab_size), start.shortlist)
    return np.sort(np.argsort(-counts, kind="stable")[: drafter.shortlist_size]).astype(np.int32)
