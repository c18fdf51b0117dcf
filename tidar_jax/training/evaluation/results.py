"""An evaluation as it is stored, in a run's `eval.json` or by `tidar eval --json`."""

from pathlib import Path
from typing import Any

from tidar_jax import files

FORMAT_VERSION = 2


def read_evaluation(path: Path) -> dict[str, Any]:
    """Returns the evaluation in the current format, whichever version wrote it."""
    evaluation = files.read_json(path)
    if evaluation.get("format_version") == 1:
        evaluation = _from_version_1(evaluation)
    files.check_version(evaluation.get("format_version"), FORMAT_VERSION, path)
    return evaluation


def _from_version_1(evaluation: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored no layout. It was quadratic, or else linear for a model whose blocks need
    their anchor, and then the pass of masks before each verifying pass was left uncounted."""
    evaluation = evaluation | {"format_version": FORMAT_VERSION}
    if "tokens_per_step" not in evaluation:
        return evaluation
    drafter = evaluation.get("origin", {}).get("drafter", {})
    if not (drafter.get("reveals_anchor") and evaluation["draft_len"] > 1):
        # With no masks in the backbone's pass, the quadratic layout is the linear one.
        is_linear = drafter.get("dflash") or drafter.get("mask_embeddings") == 0
        return evaluation | {"layout": "linear" if is_linear else "quadratic"}
    return evaluation | {
        "layout": "linear",
        "tokens_per_step": evaluation["tokens_per_step"] / 2,
        "steps_by_prompt": [2 * steps for steps in evaluation["steps_by_prompt"]],
    }
