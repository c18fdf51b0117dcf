"""What drafting gained, as a response's usage, as part of a streamed event, and for the log."""

from collections.abc import Collection
from typing import Any

from tidar_jax.engine.draft_counts import total_by_source
from tidar_jax.engine.reply import Chunk, Completion


def draft_usage(completions: Collection[Completion]) -> dict[str, Any]:
    """The keys that a response's `usage` gains, summed over its choices."""
    return {
        "drafting": {
            "steps": sum(done.steps for done in completions),
            "drafted": total_by_source(done.drafted for done in completions),
            "accepted": total_by_source(done.accepted for done in completions),
        },
        "completion_tokens_details": {
            name: sum(getattr(done, name) for done in completions)
            for name in ("accepted_prediction_tokens", "rejected_prediction_tokens")
        },
    }


def draft_summary(completions: Collection[Completion]) -> str:
    """Such as "12 steps, drafts accepted: drafter 9 of 40, prediction 80 of 88"."""
    counts = draft_usage(completions)["drafting"]
    by_source = ", ".join(
        f"{source} {counts['accepted'][source]} of {drafted}"
        for source, drafted in counts["drafted"].items()
        if drafted
    )
    drafts = f"drafts accepted: {by_source}" if by_source else "no drafts"
    return f"{counts['steps']} steps, {drafts}"


def chunk_drafts(chunk: Chunk) -> dict[str, Any]:
    """A step's number of tokens, and `[start, end, source]` for each run of accepted drafts in its
    text and its reasoning. The offsets count Unicode code points."""
    return {
        "tokens": len(chunk.token_ids),
        "content": [list(span) for span in chunk.accepted_spans],
        "reasoning": [list(span) for span in chunk.accepted_reasoning_spans],
    }
