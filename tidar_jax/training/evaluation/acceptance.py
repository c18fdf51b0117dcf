"""Which drafts were accepted, by depth and by source, in a chain or in a tree."""

from typing import Any, NamedTuple

import numpy as np


class Verified(NamedTuple):
    """Steps that verified drafts. Each array is `[steps, drafts]`, but for `counts`."""

    counts: np.ndarray
    """The tokens that each step added: its accepted drafts, and one more."""
    added: np.ndarray
    """Those tokens, followed by padding."""
    drafts: np.ndarray
    parents: np.ndarray
    """The token of the step that each draft follows: 0 is the anchor, and i is draft i - 1."""
    from_masks: np.ndarray
    from_lookup: np.ndarray


def acceptance_scores(steps: Verified) -> dict[str, Any]:
    """Each score is a share of the steps. In a chain, a draft's depth is its position."""
    depths, accepted = _follow_accepted_paths(steps)

    def by_depth(chosen: np.ndarray) -> list[float]:
        every_depth = range(1, depths.shape[1] + 1)
        return [float((chosen & (depths == depth)).any(1).mean()) for depth in every_depth]

    sources = {"masks": steps.from_masks, "copying": steps.from_lookup}
    scores: dict[str, Any] = {
        "acceptance": by_depth(accepted),
        "by_source": {
            name: {"drafted": by_depth(drafted), "accepted": by_depth(drafted & accepted)}
            for name, drafted in sources.items()
        },
    }
    if accepted.size:
        scores["first_draft_acceptance"] = float(accepted[:, 0].mean())
    return scores


def _follow_accepted_paths(steps: Verified) -> tuple[np.ndarray, np.ndarray]:
    """Each draft's depth, and whether it was accepted. A parent comes before its children."""
    count, size = steps.drafts.shape
    step = np.arange(count)
    depths, accepted = np.zeros((count, 1 + size), int), np.ones((count, 1 + size), bool)
    for index, (draft, parent) in enumerate(zip(steps.drafts.T, steps.parents.T, strict=True), 1):
        depth = depths[:, index] = depths[step, parent] + 1
        is_added = (depth < steps.counts) & (draft == steps.added[step, depth - 1])
        accepted[:, index] = accepted[step, parent] & is_added
    return depths[:, 1:], accepted[:, 1:]
