"""The engine as users run it, with learned costs and bursts: every plan gives AR's text."""

import itertools
import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import tidar_jax
from tests.drafters import test_pointer
from tests.families import FOLDER
from tests.support import REFERENCES, random_params
from tidar_jax import decode, stream
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.engine import stepper
from tidar_jax.engine.loading.model import place
from tidar_jax.engine.reply import Reply
from tidar_jax.model.config import MAX_DRAFT_LEN

pytestmark = pytest.mark.default_path


def with_adapters(**more):
    params = random_params(Adapters(4, entry_layer=1, adapter_rank=8, **more))
    weights = jax.device_get(params.weights)
    drafter = StoredDrafter(params.drafter, weights["drafter"])
    return place(StoredModel(params.config, weights["backbone"], None, drafter), jnp.float32)


def load(source, **more):
    return tidar_jax.load(source, dtype="float32", **more)


KINDS = {
    "prompt lookup": lambda _: load(FOLDER / "smollm3"),
    "joint": lambda fixture: load(fixture("smoke_run")),
    "adapters": lambda _: with_adapters(),
    "adapters, head and lookup": lambda fixture: load(fixture("drafter_run")),
    "pointer": lambda _: place(test_pointer.stored(lookup_match=2), jnp.float32),
    "DFlash": lambda _: load(FOLDER / "smollm3", drafter=REFERENCES / "dflash"),
    "Nemotron": lambda _: load(REFERENCES / "nemotron"),
}
QUICK = [("joint", "tree", 12), ("adapters", None, None)]


def cases():
    """Each kind and layout with the planner's K, and with one from a seeded shuffle of them all."""
    sizes = itertools.cycle(random.Random(0).sample(range(2, MAX_DRAFT_LEN + 1), MAX_DRAFT_LEN - 1))
    yield from QUICK
    for kind, layout in itertools.product(KINDS, (None, "quadratic", "linear", "tree")):
        for case in ((kind, layout, None), (kind, layout, next(sizes)))[: 2 if layout else 1]:
            if case not in QUICK:
                yield pytest.param(
                    *case, marks=pytest.mark.slow if layout else pytest.mark.thorough
                )


@pytest.mark.parametrize(("launch_waits", "host_ms"), [(False, 2000), (True, 0)])
def test_recording_counts_against_drafting_where_ar_hides_it(monkeypatch, launch_waits, host_ms):
    """The test moves the clock itself, by a second for each reply that a step extends."""
    engine, now = tidar_jax.Engine(with_adapters()), [0.0]
    ticks, extend = itertools.count(), Reply.extend

    def slow_extend(*arguments, **options):
        now[0] += 1
        return extend(*arguments, **options)

    clock = SimpleNamespace(perf_counter=lambda: now[0] + 1e-6 * next(ticks))
    monkeypatch.setattr(stepper, "time", clock)
    monkeypatch.setattr(Reply, "extend", slow_extend)
    monkeypatch.setattr(engine.runner, "has_finished", lambda _: launch_waits)
    for prompt in ([3, 4], [5, 6]):
        engine.add(prompt, mode="tidar", max_new_tokens=200, ignore_eos=True)
    for _ in range(12):
        engine.step()
    assert engine.planner.costs.host_ms(2) == pytest.approx(host_ms, rel=0.01)


@pytest.fixture(scope="module")
def models():
    return {}


@pytest.mark.filterwarnings("ignore:this model is not trained")
@pytest.mark.parametrize(("kind", "layout", "draft_len"), list(cases()))
def test_alone_streamed_and_in_a_batch_it_gives_ar_s_text(models, request, kind, layout, draft_len):
    if kind not in models:
        models[kind] = KINDS[kind](request.getfixturevalue)
    model, rng = models[kind], random.Random(f"{kind} {layout} {draft_len}")
    prompts = [rng.choices(range(3, 12), k=rng.randint(1, 20)) for _ in range(3)]
    options = {"temperature": rng.choice([0, 0.8]), "seed": 5, "max_new_tokens": 40}
    options |= {"ignore_eos": True}
    expected = decode(model, prompts, **options, mode="ar")

    options |= {"mode": "tidar", "layout": layout, "draft_len": draft_len}
    assert decode(model, prompts[:1], **options) == expected[:1]
    assert decode(model, prompts, **options) == expected
    chunks = list(stream(model, prompts[0], **options))
    assert chunks[-1].completion == expected[0] and any(chunk.drafts for chunk in chunks)
