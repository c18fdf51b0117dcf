"""The build hook, with a compiler that only copies a source and notes that it ran."""

import pytest

from tidar_jax.kernels.cpu import build

COMPILER = """#!/bin/sh
[ "$1" = --version ] && exec cat "$0.version"
while [ "$1" != -o ]; do shift; done
echo "$2" >> compiled
cat tidar_jax/kernels/cpu/parts/mlp.h > "$2"
! grep -q mistake "$2"
"""
EVERY = len(build.INSTRUCTION_SETS)


@pytest.fixture
def header(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    compiler.with_suffix(".version").write_text("12")
    monkeypatch.setenv("CXX", str(compiler))
    header = tmp_path / build.SOURCES / "parts/mlp.h"
    header.parent.mkdir(parents=True)
    header.write_text("first")
    return header


def install(root):
    """Returns how many libraries were compiled, and the contents of those that the wheel gets."""
    (root / "compiled").write_text("")
    build_data = {"artifacts": []}
    build.KernelBuildHook(str(root), {}, None, None, "", "wheel").initialize("", build_data)
    libraries = sorted(root / library for library in build_data["artifacts"])
    assert libraries == sorted(root.rglob("*.so"))
    return len((root / "compiled").read_text().split()), [path.read_text() for path in libraries]


def test_a_library_is_compiled_again_only_if_its_inputs_changed(tmp_path, header, monkeypatch):
    assert install(tmp_path) == (EVERY, ["first"] * EVERY)
    assert install(tmp_path) == (0, ["first"] * EVERY)
    header.write_text("second")
    assert install(tmp_path) == (EVERY, ["second"] * EVERY)
    (tmp_path / "compiler.version").write_text("13")
    assert install(tmp_path)[0] == EVERY
    monkeypatch.setitem(build.INSTRUCTION_SETS, "portable", ["-O0"])
    assert install(tmp_path)[0] == 1
    next(tmp_path.rglob("*.so")).unlink()
    assert install(tmp_path) == (1, ["second"] * EVERY)


def test_a_failed_build_leaves_no_library_of_an_earlier_source(tmp_path, header, monkeypatch):
    install(tmp_path)
    header.write_text("a mistake")
    assert install(tmp_path) == (EVERY, [])
    header.write_text("first")
    assert install(tmp_path) == (EVERY, ["first"] * EVERY)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert install(tmp_path) == (0, [])
