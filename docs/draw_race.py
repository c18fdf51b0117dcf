"""Draws the README's picture from one real race: `python docs/draw_race.py`."""

import re
import time
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import tidar_jax

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = "Why is the sky blue?"
TOKENS, COLUMNS, LINES = 96, 52, 11
Piece = tuple[str, bool]
"""A token's text, and whether it was a draft."""


def run(model: tidar_jax.Model, mode: str) -> list[tuple[float, list[Piece]]]:
    """What each step added, and when, from the first token on."""
    assert model.tokenizer
    chat, steps = [{"role": "user", "content": QUESTION}], []
    for chunk in tidar_jax.stream(model, chat, mode=mode, max_new_tokens=TOKENS):
        pieces = [
            (model.tokenizer.decode([token]), chunk.drafts[slot : slot + 1] == [token])
            for slot, token in enumerate(chunk.token_ids)
        ]
        steps.append((time.perf_counter(), pieces))
    return [(seconds - steps[0][0], pieces) for seconds, pieces in steps]


def write(axes: Axes, pieces: list[Piece]) -> None:
    """Sets the text on a grid of characters, wrapped at words, with the drafts in green."""
    text = "".join(piece for piece, _ in pieces)
    drafted = [is_draft for piece, is_draft in pieces for _ in piece]
    column = line = 0
    for word in re.finditer(r"\n+| |[^ \n]+", text):
        if word[0].startswith("\n") or column + len(word[0].strip()) > COLUMNS:
            column, line = 0, line + 1
        for at in range(word.start(), word.start() + len(word[0].strip("\n"))):
            if drafted[at]:
                axes.add_patch(Rectangle((column, line + 0.08), 1, 0.84, color="#b7ebc6", lw=0))
            axes.text(column, line + 0.72, text[at], family="monospace", size=10, parse_math=False)
            column += 1
    axes.set(xlim=(-1, COLUMNS + 1), ylim=(LINES + 0.3, -0.3), xticks=[], yticks=[])


if __name__ == "__main__":
    model = tidar_jax.load(MODEL, quantize="int4")
    # The first run of each mode compiles, and the second takes its place.
    runs = {name: run(model, name.lower()) for name in ("AR", "TiDAR") * 2}
    moment = min(steps[-1][0] for steps in runs.values())
    figure = Figure((9.4, 3.1), layout="constrained")
    for axes, (name, steps) in zip(figure.subplots(1, 2), runs.items(), strict=True):
        done = [pieces for seconds, pieces in steps if seconds <= moment]
        write(axes, [piece for pieces in done for piece in pieces])
        axes.set_title(f"{name}: {sum(map(len, done))} tokens in {len(done)} steps", loc="left")
    figure.suptitle(f"“{QUESTION}” after {moment:.1f} seconds. Green tokens are accepted drafts.")
    figure.savefig(Path(__file__).with_name("images") / "race.png", dpi=100)
