"""Helpers that several test files share."""

import contextlib
import os
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import special

import tidar_jax
from tidar_jax.checkpoints.huggingface.hub import download
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.data.encoding import encode
from tidar_jax.data.packing import pack
from tidar_jax.data.sources import Source, read_documents
from tidar_jax.decoding.guidance import Guidance
from tidar_jax.decoding.sources.block import BlockSource
from tidar_jax.decoding.sources.prompt_lookup import PromptLookup
from tidar_jax.decoding.sources.source import Recent
from tidar_jax.decoding.state import Rows
from tidar_jax.decoding.tokens import draft_all, started, verify_all
from tidar_jax.errors import UsageError
from tidar_jax.files import read_log, write_log
from tidar_jax.model import layout as layouts
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import shortlist_weights
from tidar_jax.model.params import Params, init_weights
from tidar_jax.model.transformer import Transformer
from tidar_jax.training.distillation.states import StateRows, StateStore, keeping_states

ROOT = Path(__file__).parents[1]
REFERENCES = ROOT / "tests" / "references"
GGUF = REFERENCES / "gguf"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = BackboneConfig(
    vocab_size=50, width=32, layers=2, heads=4, kv_heads=2, head_dim=8, mlp_width=48, context_len=64
)


def downloaded(name):
    """Skips the test if the hub refuses the model. The tiny models cover the same code."""
    try:
        return download(name)
    except UsageError as error:
        pytest.skip(str(error))


def rounded_to_8_bits(x, size):
    """Quantises activations as the kernels do for a matrix with blocks of this size."""
    blocks = x.reshape(*x.shape[:-1], -1, size)
    scale = abs(blocks).max(-1, keepdims=True).clip(1e-30) / 127
    return ((blocks / scale).round() * scale).reshape(x.shape)


def require(present, reason):
    """Skips on a machine that lacks something, except in CI, which must have it."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def random_params(drafter, config=TINY):
    """Randomises every weight, including those that start at zero, so that each one matters."""
    module, rng = Transformer(config, drafter), np.random.default_rng(0)
    shapes = nn.unbox(jax.eval_shape(lambda: init_weights(module, jax.random.key(0))))
    weights = jax.tree.map(lambda s: rng.normal(s.ndim == 1, 0.2, s.shape).astype("f4"), shapes)
    if size := drafter.shortlist_size:
        shortlist = rng.permutation(config.vocab_size)[:size]
        weights["shortlist"] = shortlist_weights(weights["backbone"], shortlist)
    return Params(module, jax.tree.map(jnp.asarray, weights))


@jax.jit
def causal_logits(params, tokens):
    """One plain pass, with no cache and no masks."""
    layout = layouts.causal(jnp.zeros(1, jnp.int32), len(tokens))
    return params.logits(params.forward(tokens[None], layout).hidden[0])


def assert_equals_transformers(model, name, vocabulary_stride=1):
    reference = load_file(REFERENCES / f"{name}.safetensors")
    logits = causal_logits(model.params, reference["prompt"].astype(np.int32))
    np.testing.assert_allclose(
        logits[:, ::vocabulary_stride], reference["logits"], atol=1e-3, rtol=0
    )
    [completion] = tidar_jax.decode(model, [reference["prompt"]], max_new_tokens=32)
    assert completion.token_ids == reference["greedy"].tolist()


def distribution(logits, temperature, top_k, top_p):
    """The filtered sampling distribution, computed by sorting."""
    order = np.argsort(-logits)[: top_k or None]
    mass = special.softmax(logits[order].astype(np.float64) / temperature)
    kept = np.cumsum(mass) - mass < top_p
    probabilities = np.zeros(len(logits))
    probabilities[order[kept]] = mass[kept] / mass[kept].sum()
    return probabilities


def story_prompts(model, count):
    """Openings of the rows that the test models trained on, from 1 to 40 tokens long."""
    stories = read_documents(Source(source="builtin:stories"))
    rows = list(pack(encode(stories, model.tokenizer, [0]), seq_len=64))
    lengths = [1, 40, *np.random.default_rng(0).integers(2, 16, count)]
    return [rows[index % len(rows)]["tokens"][: lengths[index]].tolist() for index in range(count)]


def padded(prompts, width):
    tokens = np.array([np.pad(prompt, (0, width - len(prompt))) for prompt in prompts], np.int32)
    return tokens, np.array([len(prompt) for prompt in prompts], np.int32)


def recent_text(texts):
    """What drafting needs of greedy rows with these texts."""
    text, lengths = padded(texts, 80)
    rows = Rows.start(lengths, tidar_jax.Settings.create(len(texts)), Guidance.off(len(texts)))
    return jax.device_put(rows), Recent(jnp.asarray(text), jnp.asarray(lengths))


def sources_with(params, rows, recent, block):
    """A model's sources of drafts, with these final states for its masks."""
    min_match = params.drafter.lookup_match
    return [
        BlockSource(params, rows, block, bool(params.drafter.head_width)),
        *[PromptLookup(recent, min_match)] * bool(min_match),
    ]


def prefilled(params, prompts, settings, plan, output_len):
    """A state that is ready for its first step."""
    prompts = padded(prompts, max(map(len, prompts)))
    start = jax.jit(started, static_argnums=(4, 5))
    return start(params, prompts, settings, Guidance.off(len(prompts[0])), output_len, plan)


@jax.jit(static_argnames="plan")
def advance(params, state, plan):
    """One step and the next drafts. Also returns the number of tokens that each row gained."""
    state, counts = verify_all(params, state, plan)
    return draft_all(params, state, plan), counts


def state_rows(params, answers, seq_len, folder, budget_bytes, weights="some"):
    model = tidar_jax.Model(params, None, False, "", "")
    model = keeping_states(model)
    store = StateStore(folder, params.module, weights, budget_bytes)
    return StateRows(answers, seq_len, store, lambda: model)


def losses(run):
    return [row["loss"] for row in read_log(run / "metrics.jsonl")]


def cut_back(run, copy, step):
    """A copy of a run, as if it was killed some steps after this checkpoint."""
    shutil.copytree(run, copy)
    for checkpoint in (copy / "checkpoints").iterdir():
        if int(checkpoint.name) > step:
            shutil.rmtree(checkpoint)
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6')
    return copy


def assert_same_run(run, other):
    assert losses(run) == losses(other)
    ours, theirs = read_model(run), read_model(other)
    jax.tree.map(np.testing.assert_array_equal, ours.backbone, theirs.backbone)
    jax.tree.map(np.testing.assert_array_equal, ours.drafter.weights, theirs.drafter.weights)


def write_stories(path, count=80):
    """Writes the shipped stories' sentences as documents, enough to hold some out."""
    text = " ".join(story.content for story in read_documents(Source(source="builtin:stories")))
    sentences = text.split(". ")
    starts = np.random.default_rng(0).integers(len(sentences) - 2, size=count)
    write_log(path, [{"text": ". ".join(sentences[at : at + 2])} for at in starts])
    return str(path)


@contextlib.contextmanager
def traces():
    """Collects an entry for each function that JAX lowers for compilation."""
    events = []

    def note(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
