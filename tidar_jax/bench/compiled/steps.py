"""The engine's programs for one request on a GPU, built from a model's shapes with no weights."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from tidar_jax import device
from tidar_jax.decoding.penalties import Penalties
from tidar_jax.decoding.settings import AR, Features, Plan
from tidar_jax.decoding.state import DecodeState
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.engine.loading.paths import Path, choose_path
from tidar_jax.engine.options import EngineOptions
from tidar_jax.engine.references import no_references
from tidar_jax.engine.running.calls import CallBuilder
from tidar_jax.engine.running.programs import FlatParams
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.model.cache import pages_for
from tidar_jax.model.config import MAX_DRAFT_LEN, BackboneConfig
from tidar_jax.model.drafter import Drafter
from tidar_jax.model.host_weights import Deferred, format_of
from tidar_jax.model.layer import recurrent_layers
from tidar_jax.model.params import Params, weight_shapes
from tidar_jax.model.placing import shapes_for_decoding
from tidar_jax.model.quantization import block_formats, quantized
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights

CONTEXT_LEN, DRAFT_LEN = 1024, 16
DTYPE = jnp.bfloat16
STEPS = ("ar", "tree", "quadratic", "drafting", "prefill")


class StepKind(NamedTuple):
    name: str
    drafter: Drafter
    plan: Plan
    is_drafting: bool = False
    """Whether it is the program that makes a tree, and not the one that verifies."""
    prompt_tokens: int = 0

    @property
    def real_tokens(self) -> int:
        return 0 if self.is_drafting else self.prompt_tokens or self.plan.draft_len

    @property
    def masks(self) -> int:
        if self.is_drafting:
            return self.plan.masks(self.drafter)
        return self.real_tokens * self.plan.masks_in_pass(self.drafter)


def step_kinds(config: BackboneConfig, share: float = 1) -> dict[str, StepKind]:
    """By the names in STEPS. `share` is the part of its model's vocabulary that the config has.

    A tree's drafter is the one that `tidar teach` trains. One program verifies any 16 drafts.
    Masks can run only in the layers after a hybrid's last recurrent one, so it lacks some steps.
    """
    from tidar_jax.training.teach.choices import drafter_settings  # it is slow to import

    settings = drafter_settings(config)
    settings = settings._replace(shortlist_size=math.ceil(share * settings.shortlist_size))
    open_to_masks = config.layers - 1 - max(recurrent_layers(config), default=-1)
    settings = settings._replace(layers=min(settings.layers, open_to_masks))
    taught = Adapters.for_training(config, settings) if open_to_masks else PROMPT_LOOKUP_ONLY
    tree = Plan(DRAFT_LEN, "tree")
    joint, quadratic = JointMasks(DRAFT_LEN), Plan(DRAFT_LEN)
    full = device.current().token_budget  # the largest step has the most scratch memory
    kinds = {
        "ar": StepKind("AR", PROMPT_LOOKUP_ONLY, AR),
        "tree": StepKind(f"tree or chain of {DRAFT_LEN}", taught, tree),
        "quadratic": StepKind(f"quadratic, K = {DRAFT_LEN}", joint, quadratic),
        "drafting": StepKind("drafting that tree", taught, tree, is_drafting=True),
        "prefill": StepKind(f"prefill of {full}", PROMPT_LOOKUP_ONLY, AR, prompt_tokens=full),
    }
    if open_to_masks < config.layers:
        del kinds["quadratic"]
    if not open_to_masks:
        del kinds["drafting"]
    return kinds


def unread_weights(config: BackboneConfig, drafter: Drafter, quantize: str | None) -> Weights:
    """A stored model's weights, with their shapes and formats and no values."""
    shapes = {"drafter": {}} | nn.unbox(weight_shapes(Transformer(config, drafter)))
    weights = jax.tree.map(lambda w: Deferred(w.shape, "bfloat16", _no_values), shapes)
    weights["backbone"] = backbone = quantized(weights["backbone"], config, quantize)
    if size := drafter.shortlist_size:
        format = format_of(backbone.get("readout", backbone["embedding"]))
        weights["shortlist"] = {
            "token_ids": Deferred((size,), "int32", _no_values),
            "readout": Deferred((size, config.width), format, _no_values),
        }
    return weights


def placed(config: BackboneConfig, drafter: Drafter, weights: Weights) -> tuple[Params, Path]:
    """The model as `load` would place it, with shapes in place of its arrays."""
    formats = block_formats(weights["backbone"])
    path = choose_path(DTYPE, None, config, drafter, formats)
    return shapes_for_decoding(path.module(config, drafter, DTYPE, bool(formats)), weights), path


def lowered(params: Params, kind: StepKind, where: Any) -> Any:
    """The program for one row, with every decode option compiled in."""
    sizes = EngineSizes(params, EngineOptions())
    calls = CallBuilder(params, sizes)
    if kind.is_drafting:
        call = calls.draft(kind.plan, [], sizes.draft_rows[0], Features.ALL)
    else:
        call = calls.idle_verify(kind.real_tokens, kind.plan, Features.ALL)
    pool = params.pool_shapes(pages_for(CONTEXT_LEN + MAX_DRAFT_LEN) * 8)  # a copy would show
    state = DecodeState.idle(params, pool, sizes.rows, sizes.table_len, MAX_DRAFT_LEN)
    state = state.replace(
        penalties=Penalties.create(sizes.rows), reference=no_references(sizes.rows)
    )
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where),
        (FlatParams.of(params), state, *call.inputs),
    )
    return call.program.function.lower(*arguments, *call.program.static_arguments)


def _no_values() -> Any:
    raise AssertionError("compiling needs only the weights' shapes")
