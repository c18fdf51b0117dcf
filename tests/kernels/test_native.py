import ctypes
from unittest.mock import Mock

import pytest

import tidar_jax
from tests.support import REFERENCES, require
from tidar_jax.kernels import matmul, native


@pytest.mark.filterwarnings("ignore:the CPU kernels do not load")
@pytest.mark.parametrize("content", [None, b"not a library"], ids=["missing", "broken"])
def test_without_the_kernels_a_model_runs_on_xla_and_says_so(monkeypatch, tmp_path, content):
    if content:
        (tmp_path / "kernels.so").write_bytes(content)
    monkeypatch.setattr(native, "_path", lambda _: tmp_path / "kernels.so")
    monkeypatch.setattr(native, "_library", lambda name: ctypes.CDLL(native._path(name)))
    assert tidar_jax.load(REFERENCES / "qwen2", dtype="float32").compute_path.startswith("XLA")


def test_kernels_that_jax_refuses_give_way_to_xla(monkeypatch):
    require(native.instruction_set(), "the CPU kernels are not built")
    monkeypatch.setattr(matmul, "check", matmul.check.__wrapped__)
    monkeypatch.setattr(native, "_register", Mock(side_effect=RuntimeError("FFI API version 0.3")))
    with pytest.warns(UserWarning, match="failed its check .FFI API version"):
        model = tidar_jax.load(REFERENCES / "qwen2", dtype="float32")
    assert model.compute_path.startswith("XLA")
