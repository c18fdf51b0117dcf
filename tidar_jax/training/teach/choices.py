"""What a lesson's config is, from the model, the device, the minutes and any drafter so far."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax

from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.engine import runtime
from tidar_jax.engine.costs import weights_read
from tidar_jax.errors import UsageError, validated
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.rounding import block_formats
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.config.stages import HUGE

WRITING_SHARE = 0.7
"""Of the minutes. Writing a token costs more than training on it, but new text teaches the most."""
COMPILING = 10
RACE_SHARE, LONGEST_RACE = 0.04, 60
COMPARING_SHARE, LONGEST_COMPARING = 0.06, 90
MOST_FOR_JUDGING = 0.25
"""The race, and each drafter that is compared, gets some seconds for compiling, and a share of the
minutes up to a number of seconds. Together they get at most this share."""
MOST_EPOCHS = 8
"""More passes over the answers would only learn them by heart."""
MASK_WEIGHTS_ON_A_CPU = 1e7
"""The layers that masks go through have about this many weights. In a short lesson, more gain
nothing: the answers are too few."""
WORTH_ROUNDING = 1e8
"""On a CPU, a model with more weights writes its answers in four bits."""
NEW_RATE, LATER_RATE = 2e-3, 7e-4


class Timetable(NamedTuple):
    """In seconds, from the lesson's start."""

    writing_ends: float
    training_ends: float
    comparing: float
    """How long each drafter gets, after that."""


def timetable(seconds: float, compared: int) -> Timetable:
    """Comparing drafters takes from writing and from training alike."""
    race = COMPILING + min(RACE_SHARE * seconds, LONGEST_RACE)
    each = COMPILING + min(COMPARING_SHARE * seconds, LONGEST_COMPARING)
    scale = min(MOST_FOR_JUDGING * seconds / (race + compared * each), 1)
    rest = seconds - compared * each * scale
    return Timetable(WRITING_SHARE * rest, rest - race * scale, each * scale)


def lesson_config(source: str, model: StoredModel, start: DrafterConfig | None) -> TrainConfig:
    """But for its answers and its number of steps."""
    backbone, cpu = model.config, runtime.on_cpu()
    seq_len = min(512 if cpu else 1024, backbone.context_len)
    if seq_len < 16:
        raise UsageError(f"a context of {seq_len} tokens is too short to teach in")
    rounds = cpu and weights_read(backbone) > WORTH_ROUNDING and not block_formats(model.backbone)
    devices = jax.device_count()
    stage = {
        "steps": HUGE,
        "batch_size": 4 * devices,
        "blocks": 32 if cpu else 64,
        "learning_rate": (LATER_RATE if start else NEW_RATE) / (1 if cpu else 2),
        "loss": {"greedy": 1, "greedy_temperature": 1, "slot_decay": 0.7},
        "warmup_steps": 10,
        "final_rate_fraction": 0.02,
    }
    values: dict[str, Any] = {
        "recipe": "drafter",
        "model": {"pretrained": source},
        "drafter": _section_of(start, backbone) if start else _new_drafter(backbone, cpu),
        "data": {"seq_len": seq_len},
        "answers": {
            "count": HUGE,
            "max_new_tokens": min(128 if cpu else 384, seq_len // 2),
            "temperature": 0.7,
            "sampled_share": 0.25,
            "quantize": "int4" if rounds else None,
            "store_states": cpu and devices == 1,
            "state_budget_gb": 20,
        },
        "mesh": {"fsdp": math.gcd(devices, backbone.width)},
        "stages": {"draft": stage},
        "checkpoint_every": 100 if cpu else 1000,
        "keep_checkpoints": 1,
    }
    return validated(TrainConfig, values)


def can_train_on(drafting: DrafterConfig) -> bool:
    """Whether the drafter recipe makes drafters of this kind."""
    return not (drafting.joint or drafting.dflash)


def _new_drafter(backbone: BackboneConfig, cpu: bool) -> dict[str, int]:
    each = weights_read(dataclasses.replace(backbone, layers=1, vocab_size=0))
    layers = min(backbone.layers // 4, round(MASK_WEIGHTS_ON_A_CPU / each) if cpu else 8)
    return {
        "draft_len": 4 if cpu else 8,
        "layers": max(layers, 1),
        "adapter_rank": 16 if cpu else 32,
        "head_width": min(1024, 2 * backbone.width),
        "shortlist_size": 4096 if cpu else 32768,
        "copy_match": 2,
    }


def _section_of(drafting: DrafterConfig, backbone: BackboneConfig) -> dict[str, int]:
    kept = ("adapter_rank", "head_width", "shortlist_size", "copy_match")
    return {name: getattr(drafting, name) for name in kept} | {
        "draft_len": drafting.mask_embeddings + 1,
        "layers": backbone.layers - drafting.entry_layer,
    }
