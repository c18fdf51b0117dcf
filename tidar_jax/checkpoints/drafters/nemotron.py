"""Reads the mask token and the drafting LoRA of a Nemotron-Labs-Diffusion checkpoint."""

from pathlib import Path

import numpy as np

from tidar_jax.checkpoints.families import names_of
from tidar_jax.checkpoints.huggingface import lora
from tidar_jax.checkpoints.huggingface.hf_config import Settings
from tidar_jax.checkpoints.stored import StoredDrafter
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.errors import UsageError
from tidar_jax.model.config import MAX_DRAFT_LEN
from tidar_jax.model.host_weights import embedding_of
from tidar_jax.model.layer import Attention, Mlp
from tidar_jax.model.weights import Weights

DRAFT_LORA = "linear_spec_lora"
FILES = tuple(f"{DRAFT_LORA}/{name}" for name in lora.FILES)
ADAPTED_GROUP, ADAPTED = "attention_out", "output"


def read(folder: Path, settings: Settings, backbone: Weights) -> StoredDrafter | None:
    if "mask_token_id" not in settings.family.reads:
        return None
    if settings.mask_token_id not in range(settings.vocab_size):
        raise UsageError(f"config.json has an invalid mask_token_id: {settings.mask_token_id}")
    adapters = (
        _adapters(folder / DRAFT_LORA, settings, backbone) if (folder / DRAFT_LORA).exists() else {}
    )
    config = JointMasks(
        draft_len=min(max(settings.block_size or MAX_DRAFT_LEN, 2), MAX_DRAFT_LEN),
        adapter_rank=len(adapters["adapters_0"][ADAPTED_GROUP]) if adapters else 0,
        unadapted=tuple(
            group for group in (*Attention.groups, *Mlp.groups) if group != ADAPTED_GROUP
        ),
        revealed_blocks=True,
        acceptance=1.0,
        reveals_anchor=True,
    )
    return StoredDrafter(
        config, {"masks": embedding_of(backbone, settings.mask_token_id)} | adapters
    )


def _adapters(folder: Path, settings: Settings, backbone: Weights) -> Weights:
    """Converts the checkpoint's LoRA, which applies only when drafting, to drafter adapters."""
    config, found, names = (
        lora.read_config(folder),
        lora.read_tensors(folder),
        names_of(settings.family),
    )
    adapters = {}
    for layer in range(settings.num_hidden_layers):
        module = f"{names['layer'].format(layer)}.self_attn.o_proj"
        shape = backbone[f"layer_{layer}"][ADAPTED].shape
        lora_a, lora_b = lora.take_factors(found, module, shape, config)
        adapters[f"adapters_{layer}"] = {ADAPTED_GROUP: lora_a, ADAPTED: lora_b}
    if found or len({np.shape(layer[ADAPTED]) for layer in adapters.values()}) > 1:
        raise UsageError(f"{folder} is supported only as a plain LoRA of one rank on every o_proj")
    return adapters
