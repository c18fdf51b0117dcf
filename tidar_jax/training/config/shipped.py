"""Where the shipped configs are."""

from pathlib import Path

PACKAGE = Path(__file__).parents[2]
# A checkout keeps the configs beside the package, and a wheel inside it.
SHIPPED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
