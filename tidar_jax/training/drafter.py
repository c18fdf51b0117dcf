"""The drafter recipe: a frozen backbone answers prompts, and only the masks learn from that."""

import logging
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from tidar_jax.checkpoints import drafter_file
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.engine.model import place
from tidar_jax.engine.runtime import compute_dtype
from tidar_jax.model import sharding
from tidar_jax.model.config import DrafterConfig
from tidar_jax.model.params import Params, mean_mask, shortlist_weights
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.training.answers import Answer, read_prompt_file, write_answers
from tidar_jax.training.config import TrainConfig
from tidar_jax.training.objective import drafter_metrics
from tidar_jax.training.recipe import Recipe, drafter_config
from tidar_jax.training.run_folder import RunFolder
from tidar_jax.training.states import StateRows

log = logging.getLogger(__name__)


def prepare(config: TrainConfig, run: RunFolder, mesh: Mesh) -> Recipe:
    source = config.model.pretrained
    assert source is not None
    whole = read_model(source)
    stored = StoredModel(whole.config, whole.backbone, whole.tokenizer)
    drafting, dtype = drafter_config(config, stored.config), compute_dtype(config.dtype)
    sharding.rules_for(stored.config, mesh)
    model = place(stored, dtype)
    prompts = read_prompt_file(model, config)
    run.start(stored.tokenizer)
    log.info("The backbone runs on %s", model.compute_path)

    answers = write_answers(model, prompts, config, run.answers)
    reader = Params(model.params.module.clone(drafting=drafting), model.params.weights)
    budget = int(config.answers.state_budget_gb * 1e9)
    rows = StateRows(reader, answers, config.data.seq_len, run.path / "states.npy", budget)

    # Masks never run through the layers before their entry.
    unused = {f"layer_{index}" for index in range(drafting.entry_layer)}
    given = {"backbone": {k: v for k, v in stored.backbone.items() if k not in unused}}
    if not drafting.entry_layer:
        given["drafter"] = {"masks": mean_mask(stored.backbone, drafting.mask_embeddings)}
    shortlist = _frequent_tokens(answers, stored.config.vocab_size, drafting)
    if shortlist is not None:
        given["shortlist"] = shortlist_weights(stored.backbone, shortlist)

    folder, fingerprint = Path(source).expanduser(), stored.fingerprint()
    backbone = str(folder.resolve()) if folder.exists() else source

    def write_drafter(weights: Weights) -> None:
        drafter = StoredDrafter(drafting, jax.device_get(weights["drafter"]), shortlist)
        contents = drafter_file.DrafterFile(drafter, backbone, fingerprint)
        drafter_file.write(run.path / drafter_file.FILE_NAME, contents)

    module = Transformer(stored.config, drafting, dtype)
    return Recipe(module, drafter_metrics, rows, ("drafter",), given, write_drafter)


def _frequent_tokens(
    answers: list[Answer], vocab_size: int, drafting: DrafterConfig
) -> np.ndarray | None:
    """The shortlist. Ties go to the lower id, which in a BPE vocabulary is the commoner token."""
    if not drafting.shortlist_size:
        return None
    counts = np.bincount(np.concatenate([answer.tokens for answer in answers]), None, vocab_size)
    return np.sort(np.argsort(-counts, kind="stable")[: drafting.shortlist_size]).astype(np.int32)
