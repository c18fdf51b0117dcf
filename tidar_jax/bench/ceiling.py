"""The speed-up that a model of some size could reach here, if its drafts were good. Synthetic."""

import functools
import time
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tidar_jax.bench.results import Chart, Results, Table
from tidar_jax.bench.slots import read_ms, written
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.decoding.guidance import Guidance
from tidar_jax.decoding.settings import Features, Plan, Settings
from tidar_jax.decoding.state import DecodeState, Rows
from tidar_jax.decoding.tokens import draft_all, verify_all
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.engine.loading.model import Model, place
from tidar_jax.engine.timing import quartiles, take_turns
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import Drafter
from tidar_jax.model.params import Params, weight_shapes
from tidar_jax.model.transformer import Transformer

PREFIX_LEN, CAPACITY, ROUNDS, STEPS = 128, 2048, 5, 3
SHAPES = {  # vocabulary, width, layers, heads, KV heads, head width, MLP width, context
    "135M": BackboneConfig(49152, 576, 30, 9, 3, 64, 1536, CAPACITY),
    "360M": BackboneConfig(49152, 960, 32, 15, 5, 64, 2560, CAPACITY),
    "1.5B": BackboneConfig(151936, 1536, 28, 12, 2, 128, 8960, CAPACITY),
    "3B": BackboneConfig(151936, 2048, 36, 16, 2, 128, 11008, CAPACITY),
    "7B": BackboneConfig(152064, 3584, 28, 28, 4, 128, 18944, CAPACITY, tied_embeddings=False),
}
"""SmolLM2's and Qwen2.5's."""


def measure(
    sizes: list[str], draft_lens: list[int], acceptance: float, dtype: Any, quantize: str | None
) -> Results:
    table, path = [], ""
    for size in sizes:
        model = random_model(SHAPES[size], dtype, quantize)
        path = model.compute_path
        table += [{"synthetic": size} | row for row in race(model.params, draft_lens, acceptance)]
        del model  # before the next is made
    note = (
        f"SYNTHETIC: real steps on random weights, counted as if each draft stood {acceptance:.0%} "
        "of the time. No trained model reached these speeds."
    )
    return Results({"results": table}, [Chart("synthetic", "speed-up", "mode")], note, path)


def random_model(config: BackboneConfig, dtype: Any, quantize: str | None) -> Model:
    # The entry layer is where its stacks divide.
    drafter_config = JointMasks(1, entry_layer=3 * config.layers // 4)
    shapes = nn.unbox(weight_shapes(Transformer(config, drafter_config)))
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(jnp.bfloat16)
    noise = np.resize(noise, max(shape.size for shape in jax.tree.leaves(shapes)))
    weights = jax.tree.map(lambda shape: noise[: shape.size].reshape(shape.shape), shapes)
    drafter = StoredDrafter(drafter_config, weights["drafter"])
    return place(StoredModel(config, weights["backbone"], None, drafter), dtype, None, quantize)


def race(params: Params, draft_lens: list[int], acceptance: float) -> Table:
    """The paper's recipe and layout, and a drafter whose masks join for the last quarter."""
    joint = JointMasks(draft_len=1)
    late = Adapters(draft_len=1, entry_layer=params.drafter.entry_layer)
    variants: list[tuple[Drafter, Plan]] = [(joint, Plan(size)) for size in (1, *draft_lens)]
    variants += [(late, Plan(size, "linear")) for size in draft_lens]
    runners: dict[Any, Any] = {"read": lambda _: read_ms(params)}
    for drafter, plan in variants:
        with_drafter = params.replace(module=params.module.clone(drafter=drafter))
        runners[plan] = functools.partial(_step_ms, with_drafter, plan)
    times = take_turns(runners, range(ROUNDS))

    table = []
    for _, plan in variants:
        low, cost, high = quartiles(np.divide(times[plan], times[Plan(1)]).tolist())
        tokens = sum(acceptance**depth for depth in range(plan.draft_len))
        table.append(
            {
                "mode": str(plan),
                "ms_per_step": quartiles(times[plan])[1],
                "times_reading_the_weights": quartiles(
                    np.divide(times[plan], times["read"]).tolist()
                )[1],
                "times_AR": cost,
                "quartiles": [low, high],
                "forced_tokens_per_step": tokens,
                "speed-up": tokens / cost,
            }
        )
    return table


def _step_ms(params: Params, plan: Plan, _: int) -> float:
    lengths: Any = np.full(1, PREFIX_LEN, np.int32)
    cache = written(params.empty_cache(1, CAPACITY))
    state = DecodeState.idle(params, cache.pool, 1, cache.tables.shape[2], plan.draft_len)
    rows = Rows.start(lengths, Settings.create(1), Guidance.off(1))
    draft = state.draft.replace(tokens=0 * state.draft.tokens)  # the first step is a full one too
    state = jax.block_until_ready(
        jax.device_put(state.replace(tables=cache.tables, rows=rows, draft=draft))
    )
    start = time.perf_counter()
    jax.block_until_ready(_steps(params, state, plan))
    return (time.perf_counter() - start) * 1e3 / STEPS


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def _steps(params: Params, state: DecodeState, plan: Plan) -> DecodeState:
    def one(_: Any, state: DecodeState) -> DecodeState:
        state, _ = verify_all(params, state, plan, Features.GREEDY)
        return draft_all(params, state, plan, Features.GREEDY)

    return jax.lax.fori_loop(0, STEPS, one, state)
