"""Generates the parts of the manual that come from the code (`make docs`).

A page marks such a part with `<!-- generated: NAME -->` and `<!-- end -->`. A test fails if one is
out of date.
"""

import argparse
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tidar_jax.cli.main import make_parser
from tidar_jax.data.sources import Source
from tidar_jax.model import layout as layouts
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.sweeps.variants import SweepSection

DOCS = Path(__file__).parent
PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(heading: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in rows]
    rule = re.sub(r"\w+", "---", heading)
    return "".join(f"| {line} |\n" for line in [heading, rule, *lines])


def config_keys() -> str:
    roots: dict[str, type[BaseModel]] = {"": TrainConfig, "sweep": SweepSection, "SOURCE": Source}
    return "\n".join(part for key, root in roots.items() for part in _sections(key, root))


def _sections(key: str, section: type[BaseModel]) -> Iterator[str]:
    rows, inner = [], {}
    for name, field in section.model_fields.items():
        if name == "stages":
            inner["stages.NAME"] = field.annotation.__args__[1]  # type: ignore[union-attr]
        elif inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            inner[f"{key}.{name}".lstrip(".")] = field.annotation
        else:
            assert field.description, f"{section.__name__}.{name} has no docstring"
            rows.append([f"`{name}`", _default(field), field.description])
    title = f"`{key}`" if key else "Top level"
    yield f"### {title}\n\n{inspect.getdoc(section)}\n\n{table('Key | Default | Meaning', rows)}"
    for name, subsection in inner.items():
        yield from _sections(name, subsection)


def _default(field: FieldInfo) -> str:
    return "required" if field.is_required() else f"`{json.dumps(field.default)}`"


def commands() -> str:
    """The reference of all commands. A flag that an earlier command explains is only listed."""
    seen: set[tuple[str, ...]] = set()
    parts = []
    for name, purpose, parser in _commands("tidar", make_parser()):
        rows = [_flag(action) for action in parser._actions if action.dest != "help"]
        known = ", ".join(row[0] for row in rows if row in seen)
        text = f"### `{name}`\n\n{purpose[0].upper()}{purpose[1:]}."
        text += f" As above: {known}.\n" if known else "\n"
        if new := [row for row in rows if row not in seen]:
            text += f"\n{table('Flag | Meaning', new)}"
        seen.update(rows)
        parts.append(text)
    return "\n".join(parts)


def _commands(name: str, parser: Any, purpose: str = "") -> Iterator[tuple[str, str, Any]]:
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    if not groups:
        yield name, purpose, parser
    for group in groups:
        for choice in group._choices_actions:
            yield from _commands(
                f"{name} {choice.dest}", group.choices[choice.dest], choice.help or ""
            )


def _flag(action: argparse.Action) -> tuple[str, ...]:
    name = action.option_strings[0] if action.option_strings else action.metavar or action.dest
    assert action.help, f"{name} has no help"
    values = action.default if isinstance(action.default, list | tuple) else [action.default]
    shown = " ".join(str(value) for value in values if value is not None and value is not False)
    several = " …" if action.nargs == "+" else ""
    default = " (required)" if action.required else shown and f" (default {shown})"
    choices = f"; from {', '.join(action.choices)}" if action.choices else ""
    return f"`{name}{several}`", f"{action.help}{choices}{default}"


def mask(layout: layouts.Layout, names: str) -> str:
    """Draws an attention mask: one line per token, with an x for each token that it attends to."""
    labels = names.split()
    lines = [f"    {''.join(f'{label:3}' for label in labels)}  position"]
    for label, attention_mask, position in zip(
        labels, layout.attention_mask[0], layout.position[0], strict=True
    ):
        lines.append(
            f"{label:4}{''.join('x  ' if seen else '.  ' for seen in attention_mask)}  {position}"
        )
    return "```\n" + "\n".join(lines) + "\n```\n"


def training_mask() -> str:
    real = layouts.packed(jnp.array([[1, 1, 1, 1, 1]]))
    return mask(layouts.add_blocks(real, jnp.array([[0, 2]]), 2), "t0 t1 t2 t3 t4 M M M M")


def step_mask() -> str:
    return mask(layouts.quadratic(jnp.array([10]), 3, 3), "a d1 d2 M0 M0 M0 M1 M1 M1 M2 M2 M2")


def tree_mask() -> str:
    return mask(layouts.tree(jnp.array([10]), jnp.array([[0, 1, 2, 1, 0]])), "a b c d e f")


PARTS: dict[str, Callable[[], str]] = {
    part.__name__: part for part in (config_keys, commands, training_mask, step_mask, tree_mask)
}


def filled(page: str) -> str:
    return PART.sub(lambda found: f"{found[1]}{PARTS[found[2]]()}{found[3]}", page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
