"""The pointer drafter's drafts and loss against a slow NumPy version, and its training."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

import tidar_jax
from tests import dspark
from tests.drafters.test_dspark import assert_beats_prompt_lookup
from tests.dspark import PROMPT_LEN, TARGET, TEXT
from tests.families import FOLDER, recorded
from tests.support import losses, story_prompts
from tests.training.test_families import as_text, with_tokenizer
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter
from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.sources.prompt_lookup import PromptLookup
from tidar_jax.decoding.sources.source import Recent
from tidar_jax.decoding.state import NO_TOKEN
from tidar_jax.drafters import copying
from tidar_jax.drafters.pointer import Pointer
from tidar_jax.engine.loading.model import place
from tidar_jax.files import write_log
from tidar_jax.model.drafter import DrafterSettings
from tidar_jax.model.host_weights import floats, shortlist_weights
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Transformer
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.config.stages import Loss, Stage
from tidar_jax.training.distillation.generation import Example
from tidar_jax.training.distillation.states import ExampleRows
from tidar_jax.training.objectives.objective import batch_loss
from tidar_jax.training.objectives.targets import choose_targets
from tidar_jax.training.train import train

thorough, slow = pytest.mark.thorough, pytest.mark.slow
SHORTLIST = np.arange(0, 64, 8, dtype=np.int32)


@functools.cache
def stored(lookup_match=0):
    """Random weights, with which it both predicts and copies."""
    model, random = read_model(TARGET), np.random.default_rng(0)
    settings = DrafterSettings(4, 1, 0, 32, len(SHORTLIST), lookup_match)
    drafter = Pointer.for_training(model.config, settings).trained_for(4, False)
    weights = {
        name: random.normal(
            0, (8 if name == "query" else 1) / spec.shape[1] ** 0.5, spec.shape
        ).astype(np.float32)
        for name, spec in drafter.weight_specs(model.config).items()
    }
    return dataclasses.replace(model, drafter=StoredDrafter(drafter, weights, SHORTLIST))


@functools.cache
def backbone_pass():
    layers = [*(1 + at for at in stored().drafter.config.target_layers), stored().config.layers]
    model = tidar_jax.load(TARGET, dtype="float32")
    states = tidar_jax.forward(model, TEXT, layers=sorted(set(layers)))
    tapped = [norm(states.hidden_states[layer]) for layer in layers]
    return np.hstack(tapped[:-1]), tapped[-1], states.logits


def norm(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + stored().config.norm_eps)


def reference(origin, drafts, first=0):
    """The probability of each token after the anchor, `TEXT[origin + 1]`, and these drafts."""
    weights, backbone = stored().drafter.weights, jax.tree.map(floats, stored().backbone)
    (tapped, final, _), text = backbone_pass(), [*TEXT[: origin + 2], *drafts]
    state = final[origin] + 0.3 * weights["join_out"] @ weights["join_in"] @ tapped[origin]
    state = norm(state + 3 * weights["masks"][len(drafts)]) * backbone["final_norm"]
    previous = backbone["embedding"][text[-1]].astype(np.float32)
    inner = weights["head_in"] @ np.hstack([norm(state), norm(previous)])
    inner = inner * expit(inner)
    readout = backbone.get("readout", backbone["embedding"])[SHORTLIST].astype(np.float32)
    log_q = dict(
        zip(SHORTLIST, log_softmax(readout @ (state + weights["head_out"] @ inner)), strict=True)
    )
    query, gates = np.split(weights["query"] @ inner, [-32])
    biases, slopes, by_distance = 0.3 * gates[:13], expit(0.3 * gates[13:26]), 0.09 * gates[26]

    mass = collections.Counter({token: np.exp(value) for token, value in log_q.items()})
    for at in range(first, origin + 1):
        match, token = 0, text[at + 1]
        while match < min(12, at + 1 - first) and text[at - match] == text[-1 - match]:
            match += 1
        score = query @ weights["key"] @ tapped[at] / len(query) ** 0.5
        score += copying.FIRST_BIASES[match] + biases[match] + slopes[match] * log_q.get(token, -8)
        mass[token] += np.exp(score + by_distance * np.log(len(text) - 1 - at))
    return {token: value / mass.total() for token, value in mass.items()}


@pytest.mark.parametrize(
    ("plan", "window"),
    [(Plan(7, "tree"), 16), pytest.param(Plan(4, "linear"), 1024, marks=slow)],
    ids=["tree", "chain"],
)
def test_its_drafts_have_the_references_probabilities(plan, window, monkeypatch):
    monkeypatch.setattr(copying, "WINDOW", window)
    monkeypatch.setattr("tidar_jax.drafters.pointer.quantize_named", lambda weights, *_: weights)
    seen = set()
    for state, anchor in dspark.steps(dspark.placed(stored()).params, plan, 14):
        origin, paths = PROMPT_LEN + anchor - 1, [([], 1.0)]
        first = max(origin // 16 * 16 + 16 - window, 0)
        draft = (state.draft.tokens, state.draft.parents, state.draft.probability)
        for token, parent, probability in zip(*(x[0].tolist() for x in draft), strict=True):
            drafts, so_far = paths[parent]
            expected = reference(origin, drafts, first)
            assert probability == pytest.approx(so_far * expected[token], rel=2e-3)
            paths.append(([*drafts, token], probability))
            seen.add((len(drafts), token in SHORTLIST))
        best = reference(origin, [], first)
        assert paths[1][0] == [max(best, key=best.get)]
    assert seen >= {(0, True), (0, False), (1, True), (1, False)}


@thorough
@pytest.mark.parametrize("chunk", [20, pytest.param(1024, marks=slow)])
def test_its_loss_is_the_references(chunk):
    model, total, count = stored(), collections.Counter(), 0
    for origin in range(PROMPT_LEN - 1, len(TEXT) - 2):
        for target in range(origin + 2, min(origin + 5, len(TEXT))):
            q = reference(origin, TEXT[origin + 2 : target])
            p = softmax(backbone_pass()[2][target - 1, list(q)])
            total["greedy"] -= p @ np.log(list(q.values()))
            total["diffusion"] -= np.log(q.get(TEXT[target], 1))
            count += 1

    weights = {"backbone": model.backbone, "drafter": model.drafter.weights}
    weights = jax.tree.map(lambda w: np.asarray(w, np.float32), weights)
    weights["shortlist"] = shortlist_weights(weights["backbone"], SHORTLIST)
    params = Params(Transformer(model.config, model.drafter.config), weights)
    loss = Loss(diffusion=1, greedy=1, greedy_temperature=1)
    stage = Stage(steps=1, blocks=len(TEXT) - PROMPT_LEN - 1, loss=loss)

    @jax.jit
    def run(params, batch):
        targets = choose_targets(batch, params.drafter, stage, jax.random.key(0))
        return batch_loss(params, batch, targets, loss, chunk)[1]

    row = ExampleRows([Example(TEXT, PROMPT_LEN)], 48)[0]
    metrics = run(params, {name: jnp.asarray(x)[None] for name, x in row.items()})
    for name, value in total.items():
        assert metrics[name] == pytest.approx(value / count, rel=1e-3)


@pytest.mark.parametrize(
    ("passage", "earlier", "offers"),
    [([], [5, 6, 7, 1, 1], True), ([], [1, 1, 5, 6, 7], False), ([5, 6, 7], [1], True)],
    ids=["before the window", "in the window", "in another text"],
)
def test_lookup_offers_only_what_the_drafter_cannot_copy(passage, earlier, offers):
    text = [*passage, NO_TOKEN, *earlier, 5, 6]
    recent = Recent(jnp.array([text + [0] * (8 - len(text))]), jnp.array([len(text)]))

    @jax.jit
    def drafts():
        lookup = PromptLookup(recent, 2, len(passage) + 1, left_to_drafter=4)
        tips, depth = lookup.tips(1), jnp.int32(0)
        children = lookup.children(tips, recent.last_token[:, None], depth)
        return lookup.draw(None, recent, depth), children, lookup.run_on(tips, 1)

    drawn, (_, probability), (deeper, deeper_probability) = drafts()
    assert drawn.offered.item() == (probability.item() > 0) == offers
    assert deeper.item() == 7 and deeper_probability.item() > 0


@slow
@pytest.mark.parametrize(
    "how", [{}, {"quantization": "int8"}, {"dtype": jnp.bfloat16}], ids=["plain", "int8", "bf16"]
)
@pytest.mark.parametrize("guidance", [{}, {"guidance_scale": 2.0, "negative_prompt": [9]}])
def test_the_engine_gives_the_text_of_ar(how, guidance):
    model = place(stored(2), how.get("dtype", jnp.float32), None, how.get("quantization"))
    prompts = [TEXT[:PROMPT_LEN], [7], [3, 4] * 9]
    options = {"max_new_tokens": 30, "temperature": 0.6, "seed": 3} | guidance
    expected = [reply.token_ids for reply in tidar_jax.decode(model, prompts, mode="ar", **options)]
    for plan in [{"draft_len": 12}, {"layout": "quadratic", "draft_len": 6}]:
        replies = tidar_jax.decode(model, prompts, **options, **plan)
        assert [reply.token_ids for reply in replies] == expected
        assert sum(reply.steps for reply in replies) < sum(map(len, expected)) - len(prompts)


@pytest.mark.parametrize("kv_heads", [3, 5, 7, 64])
def test_any_mesh_that_splits_the_heads_can_split_its_pages(kv_heads):
    shape = {"width": 64 * kv_heads, "heads": kv_heads, "kv_heads": kv_heads, "head_dim": 64}
    backbone = dataclasses.replace(stored().config, **shape)
    drafter = Pointer.for_training(backbone, DrafterSettings(4, 1, 0, 32, 0, 2))
    assert all(store.width % kv_heads == 0 for store in drafter.cache_stores(None).values())


@slow
def test_rejection_sampling_keeps_the_models_distribution():
    dspark.assert_rejection_keeps_the_distribution(dspark.placed(stored()), 2)


@slow
def test_it_trains_and_beats_prompt_lookup(pointer_run, joint_model):
    assert losses(pointer_run)[-1] < 0.9 * losses(pointer_run)[0]
    assert_beats_prompt_lookup(pointer_run, story_prompts(joint_model, 4), 24)


@slow
@pytest.mark.parametrize(
    ("name", "store_states"),
    [*((name, True) for name in ("qwen3_5", "gemma4", "granitemoe", "gpt_oss")), ("lfm2", False)],
)
def test_it_trains_on_experts_hybrids_and_windows(name, store_states, tmp_path):
    prompt = recorded(name)["prompt"].tolist()
    write_log(tmp_path / "prompts.jsonl", [{"prompt": as_text(prompt)}])
    changes = {
        "model.pretrained": with_tokenizer(FOLDER / name, tmp_path / "model"),
        "drafter": {"shortlist_size": 0, "copy_match": 0},
        "data": {"train": str(tmp_path / "prompts.jsonl"), "seq_len": 96},
        "answers": {"count": 1, "max_new_tokens": 24, "store_states": store_states},
        "stages.draft": {"steps": 150, "batch_size": 1, "learning_rate": 1e-2},
        "stages.draft.loss.greedy_temperature": 0,
    }
    train(read_config("pointer", changes), run := tmp_path / "run")
    assert_beats_prompt_lookup(run, [prompt], 24)
