"""DSpark's drafts and loss against a port of its makers' code, and its training."""

import dataclasses
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import softmax

import tidar_jax
from tests import dspark
from tests.dspark import DSPARK, PROMPT_LEN, RECORDED, SHORTLIST, TARGET, TEXT
from tests.families import FOLDER, edited, recorded
from tests.support import losses, state_rows, story_prompts
from tests.training.test_families import as_text, with_tokenizer
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter
from tidar_jax.decoding.settings import Plan
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.errors import UsageError
from tidar_jax.files import write_log
from tidar_jax.model import stacking
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Transformer
from tidar_jax.training.config.loading import config_of, read_config
from tidar_jax.training.config.stages import Loss, Stage
from tidar_jax.training.distillation.generation import Example
from tidar_jax.training.distillation.states import ExampleRows
from tidar_jax.training.objectives.objective import batch_loss
from tidar_jax.training.objectives.targets import choose_targets
from tidar_jax.training.recipes.recipe import build_module
from tidar_jax.training.train import train

thorough, slow = pytest.mark.thorough, pytest.mark.slow


@pytest.mark.parametrize("path", ["kernels", pytest.param("scanned", marks=slow)])
def test_its_chains_and_their_probabilities_are_the_references(path, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", "auto" if path == "kernels" else "off")
    monkeypatch.setattr(stacking, "wanted", lambda _: path == "scanned")
    params = dspark.placed(dspark.stored()).params
    dspark.assert_drafts_chains(params, RECORDED["logits"], RECORDED["confidence"])


@thorough
def test_a_tree_gives_the_best_token_its_confidence_and_the_others_the_rest():
    with_siblings = 0
    for state, anchor in dspark.steps(dspark.placed(dspark.stored()).params, Plan(10, "tree")):
        tokens, parents, probability, _ = (np.asarray(x[0]) for x in jax.tree.leaves(state.draft))
        q, confidence = softmax(RECORDED["logits"][anchor, 0]), RECORDED["confidence"][anchor, 0]
        expected = np.minimum((1 - confidence) * q / (1 - q.max()), confidence)
        expected[q.argmax()] = confidence
        first = parents == 0
        assert tokens[0] == q.argmax()
        np.testing.assert_allclose(probability[first], expected[tokens[first]], atol=1e-3)
        with_siblings += first.sum() > 1
    assert with_siblings


@pytest.mark.parametrize(
    ("states", "chunk"),
    [
        pytest.param("computed", 1024, marks=thorough),
        pytest.param("stored", 20, marks=slow),
    ],
)
def test_its_loss_is_the_references(states, chunk, tmp_path):
    model = dspark.stored()
    weights = {"backbone": model.backbone, "drafter": model.drafter.weights}
    weights = jax.tree.map(lambda w: jnp.asarray(np.asarray(w, np.float32)), weights)
    params = Params(Transformer(model.config, model.drafter.config), weights)
    examples = [Example(TEXT, PROMPT_LEN)]
    rows = ExampleRows(examples, 48)
    if states == "stored":
        rows = state_rows(params, examples, 48, tmp_path / "states", 10**6)
    loss = Loss(diffusion=0.1, l1_distance=0.9, confidence=1, slot_decay=math.exp(-1 / 4))
    stage = Stage(steps=1, blocks=len(TEXT) - PROMPT_LEN - 1, loss=loss)

    @jax.jit
    def run(params, batch):
        targets = choose_targets(batch, params.drafter, stage, jax.random.key(0))
        return batch_loss(params, batch, targets, loss, chunk)

    total, metrics = run(params, {name: jnp.asarray(x)[None] for name, x in rows[0].items()})
    ours = [*(metrics[name] for name in ("diffusion", "l1_distance", "confidence")), total]
    # Stored states are in bfloat16.
    np.testing.assert_allclose(ours, RECORDED["losses"], rtol=2e-3 if states == "stored" else 1e-4)


@slow
@pytest.mark.parametrize(
    "how", [{}, {"quantize": "int8"}, {"mesh": {"tensor": 1}}], ids=["plain", "int8", "mesh"]
)
def test_the_engine_gives_the_text_of_ar(how):
    model = tidar_jax.load(TARGET, drafter=DSPARK, dtype="float32", **how)
    prompts = [TEXT[:PROMPT_LEN], [7]]
    options = {"max_new_tokens": 30, "temperature": 0.6, "seed": 3}
    plans = [{"mode": "tidar"}, {"layout": "quadratic", "draft_len": 6}]
    expected = [reply.token_ids for reply in tidar_jax.decode(model, prompts, mode="ar", **options)]
    for plan in plans:
        replies = tidar_jax.decode(model, prompts, **options, **plan)
        assert model.can_draft and [reply.token_ids for reply in replies] == expected


@slow
def test_rejection_sampling_keeps_the_models_distribution():
    dspark.assert_rejection_keeps_the_distribution(dspark.placed(dspark.stored(SHORTLIST)), 1.9)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"markov_head_type": "rnn"}, "markov_head_type"),
        ({"markov_rank": 0}, "markov_rank"),
        ({"markov_rank": 4}, "markov_w1"),
        ({"sample_from_anchor": False}, "sample_from_anchor"),
        ({"draft_vocab_size": 32}, "draft_vocab_size"),
        ({"target_layer_ids": [-1, 2]}, "target_layer_ids"),
        ({"enable_confidence_head": False}, "confidence_head.proj"),
        ({"confidence_head_with_markov": False}, "confidence_head.proj.weight"),
        ({"transformer_layer_config": {}}, "speculators"),
        ({"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel"),
    ],
)
def test_a_checkpoint_that_we_would_run_differently_is_refused(changes, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        read_model(TARGET, edited(DSPARK, tmp_path / "drafter", **changes))


def test_an_output_matrix_of_its_own_gives_a_warning(tmp_path):
    path = shutil.copytree(DSPARK, tmp_path / "drafter") / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"lm_head.weight": -weights["lm_head.weight"]}, path)
    with pytest.warns(UserWarning, match="lm_head.weight differs"):
        read_model(TARGET, path.parent)
    with pytest.raises(UsageError, match="is a DSpark drafter"):
        read_model(DSPARK)


def test_the_kind_sets_a_configs_defaults_and_what_it_may_ask_for():
    backbone, shipped = read_model(TARGET).config, read_config("dspark")
    values = {"recipe": "drafter", "model": {"pretrained": "any"}, "drafter": {"kind": "dspark"}}
    stages = {"draft": {"steps": 1300}, "more": {"steps": 1}}
    bare = config_of(values | {"stages": stages}, "", False)
    assert (bare.drafter, bare.stages["draft"]) == (shipped.drafter, shipped.stages["draft"])
    assert bare.stages["more"].loss == shipped.stages["draft"].loss

    def drafter_of(name, changes):
        changes |= {"data.seq_len": 64, "answers.max_new_tokens": 8}
        return build_module(read_config(name, changes), backbone).drafter

    assert drafter_of("dspark", {}).target_layers == (1, 2)  # of four layers
    assert drafter_of("dspark", {"stages.draft.loss.confidence": 0}).confidence is None
    with pytest.raises(UsageError, match="adapter_rank 0"):
        drafter_of("drafter", {"drafter.kind": "dspark"})
    with pytest.raises(UsageError, match="the kind adapters lacks"):
        drafter_of("drafter", {"stages.draft.loss.confidence": 1})


def assert_beats_prompt_lookup(run, prompts, tokens):
    model = tidar_jax.load(run, dtype="float32")
    lookup = StoredDrafter(PROMPT_LOOKUP_ONLY, {})
    alone = dspark.placed(dataclasses.replace(read_model(run), drafter=lookup))
    expected = tidar_jax.decode(alone, prompts, mode="ar", max_new_tokens=tokens)
    options = {"mode": "tidar", "draft_len": 4, "max_new_tokens": tokens}
    ours, by_lookup = (tidar_jax.decode(each, prompts, **options) for each in (model, alone))
    assert [reply.token_ids for reply in ours] == [reply.token_ids for reply in expected]
    steps = [sum(reply.steps for reply in replies) for replies in (ours, by_lookup)]
    print("steps with the drafter and with prompt lookup alone:", steps)
    assert steps[0] < 0.8 * steps[1]


@thorough
def test_it_trains_and_beats_prompt_lookup(drafter_run, joint_run, joint_model, tmp_path):
    changes = {
        "model.pretrained": str(joint_run),
        "drafter": {"head_width": 16, "shortlist_size": 240, "copy_match": 3},
        "data.seq_len": 80,
        "answers": {"given": str(drafter_run / "answers.jsonl"), "max_new_tokens": 40},
        "stages.draft": {"steps": 200, "blocks": 8, "learning_rate": 1e-2},
    }
    train(read_config("dspark", changes), run := tmp_path / "run")
    assert losses(run)[-1] < 0.8 * losses(run)[0]
    assert_beats_prompt_lookup(run, story_prompts(joint_model, 4), 24)

    exported = tidar_jax.export(run, tmp_path / "exported", draft_model=True)
    assert read_model(joint_run, exported).drafter.config.draft_len == 4


@slow
@pytest.mark.parametrize(
    ("name", "store_states"),
    [
        *((name, True) for name in ("qwen3_5", "lfm2", "granitemoehybrid", "gemma4", "granitemoe")),
        ("qwen3_next", False),
    ],
)
def test_it_trains_on_experts_hybrids_and_shared_keys(name, store_states, tmp_path):
    prompt = recorded(name)["prompt"].tolist()
    write_log(tmp_path / "prompts.jsonl", [{"prompt": as_text(prompt)}])
    changes = {
        "model.pretrained": with_tokenizer(FOLDER / name, tmp_path / "model"),
        "drafter": {"head_width": 16, "shortlist_size": 0, "copy_match": 0},
        "data": {"train": str(tmp_path / "prompts.jsonl"), "seq_len": 96},
        "answers": {"count": 1, "max_new_tokens": 24, "store_states": store_states},
        "stages.draft": {"steps": 150, "batch_size": 1, "learning_rate": 1e-2},
    }
    train(read_config("dspark", changes), run := tmp_path / "run")
    assert any((run / "states").glob("*")) == store_states
    assert_beats_prompt_lookup(run, [prompt], 24)
