"""`tidar models`."""

import argparse
from typing import Any

from tidar_jax.disk import inventory
from tidar_jax.errors import UsageError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "models", help="list the models, drafters and caches on the disk, or remove one"
    )
    parser.add_argument("action", nargs="?", choices=["remove"], help="`remove` deletes one item")
    parser.add_argument("name", nargs="?", metavar="NAME", help="that item's name in the list")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if not args.action:
        return _print_list()
    if not args.name:
        raise UsageError("name what to remove; `tidar models` lists the names")
    item, size = inventory.remove(args.name)
    print(f"Removed {item.name} ({_in_units(size)}) from {item.folder}")


def _print_list() -> None:
    sizes = [(item, item.size) for item in inventory.listed()]
    rows = [("name", "size", "what it is", "folder")]
    rows += [
        (item.name, _in_units(size), item.description, str(item.folder)) for item, size in sizes
    ]
    rows.append(("total", _in_units(sum(size for _, size in sizes)), "", ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, size, description, folder in rows:
        line = f"{name:{widths[0]}}  {size:>{widths[1]}}  {description:{widths[2]}}  {folder}"
        print(line.rstrip())


def _in_units(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} B"
