"""The paper's recipe: every weight trains, from scratch or from a pretrained model."""

import dataclasses
import logging

from jax.sharding import Mesh

from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.data.packing import pack
from tidar_jax.data.sources import read_documents
from tidar_jax.engine.runtime import compute_dtype
from tidar_jax.errors import UsageError
from tidar_jax.model import sharding
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.params import mean_mask
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.text.tokenizer import read_tokenizer, train_tokenizer
from tidar_jax.training.config import ModelSection, TrainConfig
from tidar_jax.training.objective import joint_metrics
from tidar_jax.training.recipe import Recipe, drafter_config
from tidar_jax.training.run_folder import RunFolder

log = logging.getLogger(__name__)


def prepare(config: TrainConfig, run: RunFolder, mesh: Mesh) -> Recipe:
    assert config.data.train is not None
    documents = read_documents(config.data.train)
    stored = read_model(config.model.pretrained) if config.model.pretrained else None
    backbone = stored.config if stored else _new_backbone(config.model)
    drafting = drafter_config(config, backbone)
    sharding.rules_for(backbone, mesh)

    given = {}
    if stored is None:
        saved = read_tokenizer(run.path) if run.has_work else None
        tokenizer = saved or train_tokenizer(documents, backbone.vocab_size)
    elif stored.tokenizer is None:
        raise UsageError(f"{config.model.pretrained} has no tokenizer.json to read the data with")
    else:
        tokenizer, given["backbone"] = stored.tokenizer, stored.backbone
        given["drafter"] = _starting_drafter(stored, drafting)

    rows = pack(documents, tokenizer, list(backbone.end_tokens[:1]), config.data.seq_len)
    run.start(tokenizer)
    module = Transformer(backbone, drafting, compute_dtype(config.dtype))
    return Recipe(module, joint_metrics, rows, ("backbone", "drafter"), given)


def _starting_drafter(stored: StoredModel, drafting: DrafterConfig) -> Weights:
    """The model's own drafter, if it differs from the config's in K at most."""
    if own := stored.drafter:
        if dataclasses.replace(own.config, draft_len=drafting.draft_len) == drafting:
            return own.weights
        log.warning("The model's drafter has another shape than this config's; a new one starts")
    return {} if drafting.entry_layer else {"masks": mean_mask(stored.backbone)}


def _new_backbone(model: ModelSection) -> BackboneConfig:
    shape = model.model_dump(exclude={"pretrained"})
    return BackboneConfig(**shape, head_dim=model.width // model.heads, end_tokens=(0,))
