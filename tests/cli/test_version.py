import re

import pytest

import tidar_jax
from tests.support import ROOT
from tidar_jax.cli.main import main


def test_the_command_the_package_and_the_changelog_name_one_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert capsys.readouterr().out == f"tidar-jax {newest}\n" and tidar_jax.__version__ == newest
