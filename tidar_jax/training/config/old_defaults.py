"""The defaults of version 0.1 that have since changed. Its runs and sweeps resume with them."""

from typing import Any

Values = dict[str, Any]
VERSION = 2
"""The version of the current defaults. A run records it in `origin.json`, a sweep in its index."""
DRAFTER_LOSS = {"greedy": 1, "greedy_temperature": 0.5, "slot_decay": 0.7}
SAMPLED_ANSWERS = {"temperature": 0.7, "sampled_share": 0.25}
SHIPPED_VALUES: dict[str, Values] = {
    "drafter": {
        "drafter": {"layers": 8, "head_width": 1024, "shortlist_size": 8192, "copy_match": 3},
        "answers": {"temperature": 0, "sampled_share": 1},
        "stages": {"draft": {"blocks": 16, "warmup_steps": 20, "loss": DRAFTER_LOSS}},
    },
    "smollm/instruct_drafter": {"drafter": {"shortlist_size": 4096}, "answers": SAMPLED_ANSWERS},
    "smollm/instruct_drafter_1.7b": {"answers": SAMPLED_ANSWERS},
}
"""The values that these shipped configs had in version 0.1."""
FIRST_STAGE = {
    "batch_size": 8,
    "blocks": None,
    "learning_rate": 3e-4,
    "warmup_steps": 0,
    "final_rate_fraction": 0.1,
}
DRAFTER = {"layers": None, "adapter_rank": 0, "head_width": 0, "shortlist_size": 0, "copy_match": 0}


def for_config(values: Values) -> Values:
    """The defaults of the keys that a config with these values may leave out."""
    defaults: Values = {"eval": {"layout": "quadratic"}}
    if values.get("recipe") == "drafter" and isinstance(stages := values.get("stages"), dict):
        defaults |= {"drafter": DRAFTER, "answers": {"temperature": 0, "sampled_share": 1}}
        defaults["stages"] = {
            name: (FIRST_STAGE if name == next(iter(stages)) else {})
            | ({} if isinstance(stage, dict) and "loss" in stage else {"loss": DRAFTER_LOSS})
            for name, stage in stages.items()
        }
    return defaults
