"""A drafter's settings as JSON, as drafter files, checkpoints and evaluations store them.

A description names its `kind`, except for the four kinds that format version 1 began with. Those
keep its flat list of settings, from which the kind is inferred, so that older releases read them.
"""

from typing import Any

from tidar_jax.drafters.adapters import Adapters
from tidar_jax.drafters.dflash import DFlash
from tidar_jax.drafters.dspark import DSpark
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.drafters.lookup import LookupOnly
from tidar_jax.drafters.mtp import PredictionHead
from tidar_jax.drafters.pointer import Pointer
from tidar_jax.errors import UsageError
from tidar_jax.model.drafter import KINDS, Drafter

UNNAMED_KINDS = (JointMasks, Adapters, DFlash, LookupOnly)
NAMED_KINDS = (DSpark, Pointer, PredictionHead)
"""The other built-in kinds. Importing one adds it to `KINDS`."""
ALWAYS_STORED = {"adapter_rank": 0, "head_width": 0, "revealed_blocks": False}
"""The flat list has these for every kind. A kind without such a setting stores this value."""
STORED_IF_SET = ("reveals_anchor", "unadapted", "skips_experts")


def describe(drafter: Drafter) -> dict[str, Any]:
    settings = drafter.to_json()
    recipe = {"shift": drafter.shift, "joint": drafter.trains_backbone}
    if type(drafter) not in UNNAMED_KINDS:
        return {"kind": drafter.kind, **recipe, "settings": settings}
    settings["copy_match"] = settings.pop("lookup_match")
    if drafter.trains_backbone == (not drafter.shift):
        del recipe["joint"]
    flat = recipe | {"mask_embeddings": int(drafter.is_learned)} | ALWAYS_STORED | settings
    return {key: value for key, value in flat.items() if value or key not in STORED_IF_SET}


def from_description(description: dict[str, Any]) -> Drafter:
    if "kind" in description:
        return kind_named(description["kind"]).from_json(description["settings"])
    settings = {
        "lookup_match" if key == "copy_match" else key: value
        for key, value in description.items()
        if value or key not in ALWAYS_STORED
    }
    shift = settings.pop("shift")
    is_joint = settings.pop("joint", not shift)
    if settings.get("dflash") or settings.get("mask_embeddings") == 0:
        settings.pop("mask_embeddings", None)
        return (DFlash if settings.get("dflash") else LookupOnly).from_json(settings)
    kind = JointMasks if is_joint else Adapters
    if shift != kind.shift:
        raise UsageError(f"a drafter of the kind {kind.kind} cannot have the shift {shift}")
    return kind.from_json(settings)


def kind_named(name: str) -> type[Drafter]:
    if name not in KINDS:
        raise UsageError(
            f"the drafter kind {name!r} is not one of {', '.join(sorted(KINDS))}; "
            "import the file that defines it, or upgrade tidar-jax"
        )
    return KINDS[name]
