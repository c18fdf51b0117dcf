"""A DSpark drafter's export, against a port of its makers' code and llama.cpp's converter."""

import ctypes
import dataclasses

import numpy as np
import pytest
from safetensors.numpy import load_file

import tidar_jax
from tests import dspark
from tests.dspark import DSPARK, PROMPT_LEN, RECORDED, SHORTLIST, TARGET, TEXT
from tests.families import FOLDER
from tests.support import REFERENCES
from tidar_jax.checkpoints.drafters import draft_model, drafter_file, matching
from tidar_jax.checkpoints.gguf import gguf_file
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.cli.main import main
from tidar_jax.decoding.settings import Plan
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json


@pytest.fixture
def run(tmp_path):
    """A drafter with a shortlist, as its run's folder holds it."""
    model, folder = dspark.stored(SHORTLIST), tmp_path / "run"
    folder.mkdir()
    contents = matching.file_for(model, model.drafter, str(TARGET))
    drafter_file.write(folder / drafter_file.FILE_NAME, contents)
    return folder


def test_the_folder_of_a_published_drafter_has_its_keys_and_tensors(tmp_path):
    draft_model.write_folder(dspark.stored(), tmp_path)
    assert read_model(TARGET, tmp_path).drafter.config == read_model(TARGET, DSPARK).drafter.config
    ours, theirs = (read_json(folder / "config.json") for folder in (tmp_path, DSPARK))
    unread = {"attention_dropout", "initializer_range", "max_window_layers", "use_cache"}
    keys = theirs.keys() - unread - {"transformers_version"}
    assert {key: ours.get(key) for key in keys} == {key: theirs[key] for key in keys}
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, DSPARK))
    assert theirs.keys() - ours.keys() == {"embed_tokens.weight", "lm_head.weight"}
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], name, strict=True)


@pytest.mark.slow
def test_the_reference_drafts_from_the_folder_what_we_draft_with_a_shortlist(run, tmp_path):
    expected = RECORDED["exported_logits"], RECORDED["exported_confidence"]
    assert (RECORDED["logits"].argmax(-1) >= SHORTLIST).any()  # so the shortlist matters
    dspark.assert_drafts_chains(dspark.placed(read_model(run)).params, *expected)

    again = read_model(TARGET, tidar_jax.export(run, tmp_path / "folder", draft_model=True))
    config = dataclasses.replace(again.drafter.config, lookup_match=0)
    again = dataclasses.replace(again, drafter=dataclasses.replace(again.drafter, config=config))
    params = dspark.placed(again).params
    for state, anchor in dspark.steps(params, Plan(4, "linear")):
        assert state.draft.tokens[0].tolist() == expected[0][anchor].argmax(-1).tolist()


def test_the_gguf_file_is_what_the_converter_makes_of_the_folder(run, tmp_path):
    main(["export", str(run), str(path := tmp_path / "draft.gguf"), "--draft-model"])
    assert [file.name for file in tmp_path.glob("draft*")] == ["draft.gguf"]
    (ours, our_tensors), (theirs, tensors) = map(gguf_file.read, (path, REFERENCES / "dspark.gguf"))
    keys = [key for key in theirs if not key.startswith("general.")] + ["general.architecture"]
    assert {key: ours.get(key) for key in keys} == {key: theirs[key] for key in keys}
    assert ours["dflash.target_layers"] == [1, 3] and our_tensors.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert our_tensors[name].type == tensor.type
        np.testing.assert_array_equal(our_tensors[name].raw(), tensor.raw(), name, strict=True)


def test_beside_a_model_with_several_positions_for_a_token_it_uses_the_first(tmp_path):
    model = dataclasses.replace(dspark.stored(), config=read_model(FOLDER / "qwen3_5").config)
    drafter = dataclasses.replace(model.drafter.config, target_layers=(0, 1))
    model = dataclasses.replace(model, drafter=dataclasses.replace(model.drafter, config=drafter))
    draft_model.write_gguf(model, tmp_path / "draft.gguf", None)
    assert gguf_file.read(tmp_path / "draft.gguf")[0]["dflash.rope.dimension_sections"] == [
        8,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize("out", ["folder", "draft.gguf"])
def test_another_kind_of_drafter_is_refused_and_nothing_is_written(out, tmp_path):
    for source, has in ((TARGET, "has none"), (REFERENCES / "nemotron", "the kind joint")):
        with pytest.raises(UsageError, match=f"{has}.*--kind dspark"):
            tidar_jax.export(source, tmp_path / out, draft_model=True)
    assert not any(tmp_path.iterdir())


def test_a_drafter_that_reads_the_last_layer_is_refused(tmp_path):
    model = dspark.stored()
    drafter = dataclasses.replace(model.drafter.config, target_layers=(0, 3))
    model = dataclasses.replace(model, drafter=dataclasses.replace(model.drafter, config=drafter))
    with pytest.raises(UsageError, match="last layer's output"):
        draft_model.write_folder(model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 0.04), ("int8", 0.2)])
def test_llama_cpp_computes_the_references_logits(quantize, tolerance, run, tmp_path):
    """It is given the model's hidden states, and then a block, as its own drafting loop does."""
    llama = pytest.importorskip("llama_cpp")

    def context_of(path, other=None):
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.ctx_other, settings.n_threads_batch = 64, other, 1
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        context = model and llama.llama_init_from_model(model, settings)
        assert context
        return context

    def decode(context, start, tokens=None, states=None):
        size = len(states if tokens is None else tokens)
        batch = llama.llama_batch_init(size, 0 if states is None else states.shape[1], 1)
        batch.n_tokens = size
        given = (batch.embd, states) if tokens is None else (batch.token, np.int32(tokens))
        ctypes.memmove(given[0], given[1].tobytes(), given[1].nbytes)
        for at in range(size):
            batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = start + at, 1, 0
            batch.logits[at] = tokens is not None
        assert not llama.llama_decode(context, batch)

    path = tidar_jax.export(run, tmp_path / "draft.gguf", draft_model=True, quantize=quantize)
    drafting = context_of(path, context_of(tidar_jax.export(TARGET, tmp_path / "model.gguf")))
    llama.llama_set_causal_attn(drafting, False)
    decode(drafting, 0, states=RECORDED["tapped"][:PROMPT_LEN])
    decode(drafting, PROMPT_LEN, [TEXT[PROMPT_LEN], 5, 5])
    rows = (llama.llama_get_logits_ith(drafting, at) for at in range(3))
    logits = np.stack([np.ctypeslib.as_array(row, (64,)) for row in rows])
    expected = RECORDED["exported_logits"][0]
    np.testing.assert_allclose(logits, expected, atol=tolerance)  # tokens differ by about 1
