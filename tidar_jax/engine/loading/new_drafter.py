"""Gives a model that is already on its device another drafter."""

from dataclasses import replace

from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.engine.loading.model import Model, prepared
from tidar_jax.errors import UsageError
from tidar_jax.model import stacking
from tidar_jax.model.placing import for_decoding


def with_drafter(model: Model, stored: StoredModel) -> Model:
    """Returns a loaded model with the drafter of `stored`, which is its origin read again. The two
    share the backbone's arrays. On a mesh, each device holds the whole of the new drafter."""
    assert model.origin
    old, quantize = model.params, model.origin.quantize
    module, weights, _ = prepared(
        stored, old.module.dtype, old.mesh, quantize, old.device, old.module.int8_cache
    )
    converted = module.drafter.decoding_weights(weights, module.config, module.cpu_kernels)
    if (
        stacking.wanted(decoding=True)  # the stacks end at the drafter's entry layer
        or converted["backbone"] is not weights["backbone"]
        or module.cpu_kernels != old.module.cpu_kernels
        or module.gpu_products != old.module.gpu_products
    ):
        raise UsageError("it needs the backbone in another form; start the server again to use it")
    # The weights are converted already, and prompt lookup leaves them as they are.
    placing = module.clone(drafter=PROMPT_LOOKUP_ONLY)
    added = for_decoding(placing, converted | {"backbone": {}}, old.mesh, old.device).weights
    params = old.replace(
        module=old.module.clone(drafter=module.drafter),
        weights=added | {"backbone": old.weights["backbone"]},
    )
    return replace(model, params=params, can_draft=True)
