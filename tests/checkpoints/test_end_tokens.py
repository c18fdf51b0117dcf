"""A reply ends at every end token, whichever of a model's files names it, or if none does."""

import shutil

import pytest
from gguf import TokenType

import tidar_jax
from tests.gguf_files import rewritten
from tests.support import GGUF, ROOT
from tidar_jax.checkpoints.drafters import matching
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json, write_json
from tidar_jax.text import markers

STORED = ROOT / "tests/formats/v1"
Q4_K_M = GGUF / "llama-Q4_K_M.gguf"
PROMPT, OPTIONS = [[5, 6, 7]], {"max_new_tokens": 12, "mode": "ar"}


def reply_of(source):
    [completion] = tidar_jax.decode(tidar_jax.load(source, dtype="float32"), PROMPT, **OPTIONS)
    return completion.token_ids, completion.finish_reason


def with_tokens(source, folder, texts, special=False):
    """A copy in which these tokens have other texts."""
    shutil.copytree(source, folder)
    tokenizer = read_json(folder / "tokenizer.json")
    model = tokenizer["model"]
    gone = {text for text, at in model["vocab"].items() if at in texts}
    model["vocab"] = {texts.get(at, text): at for text, at in model["vocab"].items()}
    model["merges"] = [pair for pair in model["merges"] if not gone & {*pair, "".join(pair)}]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer["added_tokens"] += [
        {"id": at, "content": text, "special": special, **flags} for at, text in texts.items()
    ]
    write_json(folder / "tokenizer.json", tokenizer)
    return folder


@pytest.mark.parametrize("text", ["<|file_sep|>", "<|named_by_the_tokenizer|>"])
def test_a_folders_reply_ends_at_a_token_that_its_config_does_not_name(text, tmp_path):
    whole, _ = reply_of(STORED / "export")
    end = whole[4]
    folder = with_tokens(STORED / "export", tmp_path / "model", {end: text})
    if "named" in text:
        settings = read_json(folder / "tokenizer_config.json")
        write_json(folder / "tokenizer_config.json", settings | {"eos_token": text})
    assert reply_of(folder) == (whole[: whole.index(end) + 1], "stop")

    model, before = read_model(folder), read_model(STORED / "export")
    assert model.config.end_tokens == (0, end)  # training puts the first between documents
    assert model.fingerprint() == before.fingerprint()
    for target in ("out", "out.gguf"):
        assert {*read_model(export(folder, tmp_path / target)).config.end_tokens} == {0, end}


def test_a_stored_run_ends_at_them_too(tmp_path):
    folder = with_tokens(STORED / "run", tmp_path / "run", {271: "<|eot_id|>"})
    assert read_model(folder).config.end_tokens == (0, 271)


@pytest.mark.parametrize(("special", "ends"), [(True, (0, 271)), (False, (0,))])
def test_the_html_tag_ends_a_reply_only_as_a_control_token(special, ends, tmp_path):
    folder = with_tokens(STORED / "export", tmp_path / "model", {271: "</s>"}, special)
    assert read_model(folder).config.end_tokens == ends


def with_more_tokens(metadata, texts):
    """In place of the last ones."""
    metadata["tokenizer.ggml.tokens"][-len(texts) :] = texts
    metadata["tokenizer.ggml.token_type"][-len(texts) :] = [TokenType.USER_DEFINED] * len(texts)


@pytest.mark.parametrize("how", ["<|fim_pad|>", "fim_sep_token_id"])
def test_a_gguf_files_reply_ends_where_llama_cpps_does(how, tmp_path):
    whole, _ = reply_of(Q4_K_M)
    end = whole[4]

    def change(metadata, _):
        if how.endswith("_id"):
            metadata[f"tokenizer.ggml.{how}"] = end
        else:
            metadata["tokenizer.ggml.tokens"][end] = how

    path = rewritten(Q4_K_M, tmp_path / "model.gguf", change)
    assert reply_of(path) == (whole[: whole.index(end) + 1], "stop")


def test_smollm2_keeps_its_drafter_and_the_token_between_documents(smollm2):
    model = read_model(smollm2)
    texts = [model.tokenizer.backend.id_to_token(token) for token in model.config.end_tokens]
    assert texts == ["<|im_end|>", "<|endoftext|>", "<reponame>"] and matching.shipped_for(model)


def test_an_export_to_gguf_keeps_every_end_token_or_is_refused(tmp_path):
    texts = {268: "<|im_end|>", 269: "<|fim_pad|>"}
    folder = with_tokens(STORED / "export", tmp_path / "model", texts)
    write_json(folder / "generation_config.json", {"eos_token_id": [0, 268, 269, 7, 8]})
    exported = read_model(export(folder, tmp_path / "five.gguf"))
    assert sorted(exported.config.end_tokens) == [0, 7, 8, 268, 269]
    write_json(folder / "generation_config.json", {"eos_token_id": [0, 7, 8, 9]})
    with pytest.raises(UsageError, match=r"llama\.cpp would not stop at \[9\]"):
        export(folder, tmp_path / "four.gguf")
    assert not list(tmp_path.glob("*four*"))


@pytest.mark.slow
def test_llama_cpp_has_the_same_end_tokens(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    others = ["<|im_start|>", "<|fim_prefix|>", "<file_sep>", "<|user|>"]
    # Of each kind of file end it takes one, so each token is tried alone.
    cases = [[text] for text in (*markers.TURN_ENDS, *markers.FILE_ENDS, *others) if text != "</s>"]
    for texts in [*cases, ["<|end|>", "<|call|>", "<|return|>"]]:
        path = tmp_path / "model.gguf"
        if "<|tool_response>" not in texts:  # beside it, llama.cpp drops this file's own </s>
            rewritten(
                Q4_K_M, path, lambda metadata, _, texts=texts: with_more_tokens(metadata, texts)
            )
            peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
            theirs = {t for t in range(512) if llama_cpp.llama_vocab_is_eog(peer._model.vocab, t)}
            assert {*read_model(path).config.end_tokens} == theirs, texts
