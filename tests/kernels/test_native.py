import ctypes
from unittest.mock import Mock

import jax.numpy as jnp
import pytest

import tidar_jax
from tests.support import GGUF, REFERENCES, require
from tidar_jax.kernels import matmul_check, native
from tidar_jax.kernels.packing import FORMATS
from tidar_jax.kernels.quantized import BLOCK_FORMATS


@pytest.mark.filterwarnings("ignore:the CPU kernels do not load")
@pytest.mark.parametrize("content", [None, b"not a library"], ids=["missing", "broken"])
def test_without_the_kernels_a_model_runs_on_xla_and_says_so(monkeypatch, tmp_path, content):
    if content:
        (tmp_path / "kernels.so").write_bytes(content)
    monkeypatch.setattr(native, "_path", lambda _: tmp_path / "kernels.so")
    monkeypatch.setattr(native, "_library", lambda name: ctypes.CDLL(native._path(name)))
    assert tidar_jax.load(REFERENCES / "qwen2", dtype="float32").compute_path.startswith("XLA")


@pytest.fixture
def checked_again(monkeypatch):
    require(native.instruction_set(), "the CPU kernels are not built")
    monkeypatch.setattr(matmul_check, "check", matmul_check.check.__wrapped__)


@pytest.mark.usefixtures("checked_again")
def test_kernels_that_jax_rejects_fall_back_to_xla(monkeypatch):
    monkeypatch.setattr(native, "_register", Mock(side_effect=RuntimeError("FFI API version 0.3")))
    with pytest.warns(UserWarning, match="failed its check .FFI API version"):
        model = tidar_jax.load(REFERENCES / "qwen2", dtype="float32")
    assert model.compute_path.startswith("XLA")


def break_product(monkeypatch, format, tokens):
    """Imitates a miscompiled tile: one output is off by a hundredth, at one token count."""
    real = native.kernel

    def kernel(name, shapes, **options):
        def project(x, count, *arrays, formats):
            results = real(name, shapes, **options)(x, count, *arrays, formats=formats)
            return [
                y.at[..., 17].multiply(jnp.where(count == tokens, 1.01, 1))
                if FORMATS[index] == format
                else y
                for y, index in zip(results, formats, strict=True)
            ]

        return project if name == "tidar_project" else real(name, shapes, **options)

    monkeypatch.setattr(native, "kernel", kernel)


@pytest.mark.usefixtures("checked_again")
@pytest.mark.parametrize(("format", "tokens"), [("Q4_K", 1), ("Q6_K", 5), ("float16", 11)])
def test_one_wrong_product_makes_a_model_fall_back_to_xla(format, tokens, monkeypatch):
    break_product(monkeypatch, format, tokens)
    with pytest.warns(UserWarning, match=f"{format.removesuffix('16')} product .* failed"):
        model = tidar_jax.load(GGUF / "llama-Q4_K_M.gguf", dtype="float32")
    assert model.compute_path.startswith("XLA")


@pytest.mark.usefixtures("checked_again")
def test_only_the_formats_that_a_model_or_its_drafter_uses_are_checked(monkeypatch):
    break_product(monkeypatch, "Q8_0", 2)
    model = tidar_jax.load(GGUF / "llama-Q4_K_M.gguf", dtype="float32")
    assert model.compute_path.startswith("CPU kernels")
    stored = REFERENCES.parent / "formats" / "v1"
    with pytest.warns(UserWarning, match="Q8_0 product"):
        model = tidar_jax.load(stored / "export", drafter=stored / "drafter_run", dtype="float32")
    assert model.compute_path.startswith("XLA")


@pytest.mark.usefixtures("each_kernel_build")
def test_every_build_passes_every_check():
    problems = [check.problem for check in matmul_check.checks(native.instruction_set())]
    assert problems == [None] * (1 + len(BLOCK_FORMATS))
