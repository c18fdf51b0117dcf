"""The multi-token prediction head against a reference in torch; see references/record_mtp.py."""

import dataclasses
import functools
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tidar_jax
from tests.families import FOLDER
from tests.support import REFERENCES, TINY, advance, prefilled
from tidar_jax.bench.compiled.steps import unread_weights
from tidar_jax.checkpoints.drafters import drafter_file, matching, taught
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter
from tidar_jax.decoding.settings import Plan
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.drafters.mtp import LAYER, PredictionHead
from tidar_jax.engine.running.runner import Runner
from tidar_jax.errors import UsageError
from tidar_jax.model.host_weights import format_of
from tidar_jax.model.layer import Attention, Experts, LayerSpec
from tidar_jax.model.quantization import quantize_weight

HEADS = REFERENCES / "mtp"
CHAIN, TREE = Plan(4, "linear"), Plan(10, "tree")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def recorded(name):
    return load_file(HEADS / f"{name.removesuffix('.gguf')}_drafts.safetensors")


def checkpoint(name, folder, edit=lambda head: head):
    """The GGUF file, or the family's tiny model with the head's tensors added."""
    if name.endswith(".gguf"):
        return HEADS / name
    weights = shutil.copytree(FOLDER / name, folder / name) / "model.safetensors"
    save_file(load_file(weights) | edit(load_file(HEADS / f"{name}.safetensors")), weights)
    return weights.parent


def without_lookup(source, **options):
    model = tidar_jax.load(source, **{"dtype": "float32"} | options)
    drafter = dataclasses.replace(model.params.drafter, lookup_match=0)
    params = model.params.replace(module=model.params.module.clone(drafter=drafter))
    return dataclasses.replace(model, params=params)


def steps_of(params, reference, plan):
    """Yields the state after each step, and how many tokens of the reply precede its anchor."""
    state = prefilled(params, [reference["prompt"]], tidar_jax.Settings.create(1), plan, 40)
    gained = []
    while sum(gained) < len(reference["reply"]) - 4:
        state, counts = advance(params, state, plan)
        gained.append(int(counts[0]))
        yield state, sum(gained) - 1
    reply = state.text[0, len(reference["prompt"]) :][: sum(gained)]
    assert reply.tolist() == reference["reply"][: len(reply)].tolist()
    assert 4 in gained and min(gained[1:]) < 3  # drafts were accepted, and rejected


def assert_chains_as_recorded(params, reference):
    for state, at in steps_of(params, reference, CHAIN):
        expected = reference["chains"][at]
        np.testing.assert_allclose(params.logits(state.draft_states[0, :3]), expected, atol=1e-3)
        assert state.draft.tokens[0].tolist() == expected.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("qwen3_5", "auto"),
        *(slow(name, "auto") for name in ("qwen3_5_moe", "qwen3_next")),
        *(slow(name, "auto") for name in ("qwen3_5.gguf", "qwen3_5_moe.gguf")),
        *(slow(name, "off") for name in ("qwen3_5", "qwen3_5_moe")),
    ],
)
def test_a_chain_has_the_references_drafts(name, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    model = tidar_jax.load(checkpoint(name, tmp_path), dtype="float32")
    assert_chains_as_recorded(model.params, recorded(name))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_a_gguf_file_has_the_same_head_as_its_checkpoint(name, tmp_path):
    ours, converted = (read_model(checkpoint(n, tmp_path)).drafter for n in (name, f"{name}.gguf"))
    assert ours.config.network.layer_specs == converted.config.network.layer_specs

    def assert_equal(*both):
        np.testing.assert_allclose(*(np.asarray(weight, "f4") for weight in both), atol=1e-6)

    jax.tree.map(assert_equal, ours.weights, converted.weights)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [pytest.param("qwen3_5_moe", "auto", marks=pytest.mark.thorough), slow("qwen3_5", "off")],
)
def test_a_tree_has_the_branches_of_the_references_beam_search(
    name, kernels, tmp_path, monkeypatch
):
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    params, reference = without_lookup(checkpoint(name, tmp_path)).params, recorded(name)
    for state, at in steps_of(params, reference, TREE):
        draft, paths = jax.device_get(state.draft), [()]
        for token, parent in zip(draft.tokens[0], draft.parents[0], strict=True):
            paths.append((*paths[parent], token))
        theirs = [tuple(path[path >= 0]) for path in reference["paths"][at]]
        expected = dict(zip(theirs, reference["probabilities"][at], strict=True))
        ours = dict(zip(paths[1:], draft.probability[0], strict=True))
        assert ours == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("kernels", [pytest.param("auto", marks=pytest.mark.thorough), slow("off")])
def test_the_engines_drafts_survive_chunks_shared_prefixes_guidance_and_preemption(
    kernels, tmp_path, monkeypatch
):
    """Every prompt is the start of the recorded text, so every chain is a recorded one."""
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    model, reference = without_lookup(checkpoint("qwen3_5", tmp_path)), recorded("qwen3_5")
    text, start = [*reference["prompt"], *reference["reply"]], len(reference["prompt"])
    draft, checked = Runner.draft, []

    def draft_and_check(runner, plan, rows, *arguments):
        result = draft(runner, plan, rows, *arguments)
        for row in rows if plan == CHAIN else ():
            at = int(runner.state.rows.length[row]) - start
            if runner.state.rows.active[row]:
                logits = model.params.logits(runner.state.draft_states[row, :3])
                checked.append(float(abs(logits - reference["chains"][at]).max()))
        return result

    monkeypatch.setattr(Runner, "draft", draft_and_check)
    engine = tidar_jax.Engine(model, max_rows=5, cache_tokens=192, token_budget=29)
    engine.sizes.buckets, engine.sizes.draft_rows = [29], [5]  # so that few programs compile
    chain, tree = ({"layout": plan.layout, "draft_len": plan.draft_len} for plan in (CHAIN, TREE))
    for engine.stepper.looks_ahead, reuse_cache in ((False, True), (True, True), (False, False)):
        guided = chain | {"guidance_scale": 1.5, "negative_prompt": text[:40]}
        requests = {}
        for length, options in [
            (37, tree),
            *((n, chain) for n in (37, 38, 39, 49, 65)),
            (40, guided),
        ]:
            options = options | {"max_new_tokens": len(text) - length, "reuse_cache": reuse_cache}
            requests[engine.add(text[:length], **options)] = length
        while engine.busy:
            for request, chunk in engine.step():
                if chunk.completion:
                    assert not chunk.completion.error
                    assert chunk.completion.token_ids == text[requests[request] :]
    counts = engine.scheduler.counts
    assert counts["preempted"] and counts["reused"] and not engine.scheduler.memory.held
    assert len(checked) > 100 and max(checked) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", [{}, {"quantize": "int4"}, {"mesh": {"tensor": 1}}, {"dtype": "bfloat16"}], ids=str
)
def test_the_text_is_that_of_ar(how, tmp_path):
    """A request that is alone runs in bursts."""
    model = tidar_jax.load(checkpoint("qwen3_5_moe", tmp_path), **{"dtype": "float32"} | how)
    prompt = recorded("qwen3_5_moe")["prompt"]
    assert model.can_draft
    if "quantize" in how:
        layer = model.params.weights["drafter"][LAYER]
        assert [format_of(layer[name]) for name in ("expert_up", "value")] == ["Q8_0"] * 2

    def replies(prompts, **options):
        return tidar_jax.decode(model, prompts, max_new_tokens=36, **options)

    for prompts, options in (([prompt], {}), ([prompt, [7]], {"temperature": 0.7, "seed": 3})):
        expected = [reply.token_ids for reply in replies(prompts, mode="ar", **options)]
        for plan in ({"mode": "tidar"}, {"layout": "quadratic", "draft_len": 6}):
            drafted = replies(prompts, **options, **plan)
            assert [reply.token_ids for reply in drafted] == expected
            assert options or how or drafted[0].steps < 24


@pytest.mark.slow
def test_rejection_sampling_draws_from_the_models_distribution(tmp_path):
    """The third token is the first that two drafts can decide."""
    params = tidar_jax.load(checkpoint("qwen3_5", tmp_path), dtype="float32").params
    count, prompt = 2000, recorded("qwen3_5")["prompt"][:5]
    prompts = (np.tile(prompt, (count, 1)), np.full(count, len(prompt), np.int32))

    def frequencies(draft_len, seed):
        settings = tidar_jax.Settings.create(count, temperature=1.0, seed=seed, rejection=True)
        options = {"output_len": 3, "draft_len": draft_len, "layout": "linear"}
        decoded = tidar_jax.decode_tokens(params, *prompts, settings, **options)
        return np.stack([np.bincount(x, minlength=64) for x in decoded.token_ids.T]), decoded.steps

    (ours, steps), (expected, ar_steps) = frequencies(3, 0), frequencies(1, count)
    chi_square = ((ours - expected) ** 2 / np.maximum(ours + expected, 1)).sum(1)
    assert chi_square.max() < 110 and steps.sum() < ar_steps.sum()  # 63 degrees of freedom


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda head: {n: head[n] for n in head if "mtp.fc" not in n}, "no mtp.fc.weight"),
        (lambda head: {n: head[n] for n in head if "o_proj" not in n}, "no mtp.layers.0.self_attn"),
        (lambda head: head | {"mtp.layers.1.norm.weight": np.ones(2, "f4")}, "has mtp.layers.1"),
    ],
)
def test_a_model_loads_without_a_head_that_cannot_be_read(edit, cause, tmp_path):
    with pytest.warns(UserWarning, match=f"prediction head is not used: .*{cause}"):
        assert read_model(checkpoint("qwen3_5", tmp_path, edit)).drafter is None


def test_a_taught_drafter_and_a_named_one_replace_the_head(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    model = read_model(source := checkpoint("qwen3_5", tmp_path))
    assert taught.with_found_drafter(model).drafter.config.kind == "mtp"
    other = StoredDrafter(Adapters(4, entry_layer=1), {"masks": np.zeros((1, 32), "f4")})
    drafter_file.write(tmp_path / "other", file := matching.file_for(model, other, "tiny"))
    assert read_model(source, tmp_path / "other").drafter.config == other.config
    taught.folder_for(model).mkdir(parents=True)
    taught.store(model, file)
    assert taught.with_found_drafter(model).drafter.config == other.config


def test_a_drafter_file_holds_the_head_for_models_of_its_shape(tmp_path):
    model = read_model(checkpoint("qwen3_5_moe", tmp_path))
    drafter_file.write(tmp_path / "head", matching.file_for(model, model.drafter, "tiny"))
    assert read_model(FOLDER / "qwen3_5_moe", tmp_path / "head").drafter.config == (
        model.drafter.config
    )
    with pytest.raises(UsageError, match="another backbone"):
        read_model(FOLDER / "qwen3_5_text", tmp_path / "head")
    with pytest.raises(UsageError, match="only from its model's own file"):
        read_model(FOLDER / "qwen3_5", HEADS / "qwen3_5.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_5_moe.gguf"])
def test_an_export_keeps_the_head(name, tmp_path):
    exported = export(checkpoint(name, tmp_path), tmp_path / f"exported_{name}")
    params = tidar_jax.load(exported, dtype="float32").params
    assert_chains_as_recorded(params, recorded("qwen3_5_moe"))


@pytest.mark.parametrize(("quantize", "usual"), [("int4", "Q4_K"), ("int8", "Q8_0")])
def test_it_is_quantised_with_its_model(quantize, usual):
    spec = LayerSpec(Attention(gated=True), Experts(4, 2, 256))
    config = dataclasses.replace(TINY, width=256, layers=1, layer_specs=(spec,))
    head = PredictionHead(4, network=config, last_layer=0)
    weights = unread_weights(config, head, quantize)
    weights["drafter"][LAYER]["query"] = quantize_weight(weights["drafter"][LAYER]["query"], "Q6_K")
    layer = head.decoding_weights(weights, config, True)["drafter"][LAYER]
    formats = [format_of(layer[name]) for name in ("expert_up", "value", "router", "query")]
    assert formats == [usual, "Q8_0", "bfloat16", "Q6_K"]
