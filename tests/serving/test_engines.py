"""The server's context and pool follow the memory that it may use."""

import dataclasses

import jax
import pytest

import tidar_jax
from tests.support import TINY
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.options import EngineOptions
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Transformer
from tidar_jax.serving.engines import capacity

GIB = 1 << 30
TOKEN_BYTES = 24 * 2 * 2048 * 2
"""The keys and values of one token in SmolLM2-1.7B, in 16 bits."""


class Weights:
    nbytes = GIB


@pytest.fixture
def capacity_with(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator reports its own memory")

    def capacity_with(gib, context, replicas=1, kernels=True, max_context=None, **sizes):
        monkeypatch.setattr(runtime, "host_memory", lambda: gib * GIB)
        shape = {"layers": 24, "heads": 32, "kv_heads": 32, "head_dim": 64, "context_len": context}
        config = dataclasses.replace(TINY, **shape)
        module = Transformer(config, PROMPT_LOOKUP_ONLY, cpu_kernels=kernels, half_cache=True)
        model = tidar_jax.Model(Params(module, {"backbone": Weights()}), None, False, "", "")
        return capacity([model] * replicas, max_context, EngineOptions(max_rows=8, **sizes))

    return capacity_with


@pytest.mark.parametrize(("gib", "context"), [(6, 8192), (16, 32_768)])
def test_the_context_is_the_models_own_and_finished_texts_take_no_more(capacity_with, gib, context):
    found = capacity_with(gib, context)
    assert found.context == context < found.cache_tokens
    assert found.idle_tokens * TOKEN_BYTES <= 2 * GIB


@pytest.mark.parametrize(("gib", "replicas", "allowed"), [(4, 1, 1), (16, 1, 7), (9, 2, 1.5)])
def test_less_memory_gives_the_longest_context_that_fits(capacity_with, gib, replicas, allowed):
    found = capacity_with(gib, 131_072, replicas)
    assert 0.9 * allowed * GIB < found.context * TOKEN_BYTES
    assert found.context < found.cache_tokens <= allowed * GIB / TOKEN_BYTES


def test_a_pool_that_is_resident_from_the_start_keeps_its_usual_size(capacity_with):
    found = capacity_with(64, 131_072, kernels=False)
    assert 8192 < found.context < found.cache_tokens <= 2 * GIB / TOKEN_BYTES


def test_the_flags_override_the_memory(capacity_with):
    found = capacity_with(4, 131_072, max_context=20_000)
    assert found.context == 20_000 and found.cache_tokens > 40_000
    assert capacity_with(64, 8192, cache_tokens=1024) == (1023, 1024, None)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": "5000"}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}),
        ("4:memory:/docker/x\n3:cpu:/\n0::/", {"memory/memory.limit_in_bytes": "5000"}),
    ],
)
def test_a_containers_limit_counts_as_the_machines_memory(tmp_path, monkeypatch, groups, limits):
    monkeypatch.setattr(runtime, "CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(runtime, "CGROUP_ROOT", tmp_path)
    assert runtime.host_memory() > GIB
    for name, text in (limits | {"groups": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert runtime.host_memory() == 5000
