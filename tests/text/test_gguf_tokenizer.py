"""Against the tokens that llama.cpp gave; see tests/references/record_gguf.py."""

from pathlib import Path
from unicodedata import is_normalized

import pytest
import tokenizers
from gguf import TokenType

from tests.gguf_files import llama_cpp_source, with_gemma4_tokenizer
from tests.support import GGUF
from tidar_jax.checkpoints.gguf import gguf_file
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json
from tidar_jax.text import gguf_tokenizer, gguf_vocabulary
from tidar_jax.text.tokenizer import Tokenizer, read_tokenizer

RECORDED = read_json(GGUF / "tokens.json")
TEXTS = RECORDED.pop("texts")


def metadata_for(name):
    if name == "sentencepiece":
        return gguf_file.read(GGUF / "llama-Q4_K_M.gguf")[0]
    if name == "gemma4":
        return with_gemma4_tokenizer(metadata_for("sentencepiece"))
    metadata = gguf_file.read(GGUF / "qwen2-Q3_K_M.gguf")[0]
    # The file names no start token, and llama.cpp then takes token 11.
    return metadata | {"tokenizer.ggml.pre": name, "tokenizer.ggml.bos_token_id": 11}


@pytest.mark.parametrize("name", RECORDED)
def test_it_gives_the_tokens_of_llama_cpp_also_after_an_export(name):
    tokenizer = gguf_tokenizer.read(metadata_for(name), "file")
    again = gguf_tokenizer.read(gguf_vocabulary.metadata_of(tokenizer, 520, (2,)), "export")
    assert tokenizer.encode_all(TEXTS) == RECORDED[name]
    assert again.encode_all(TEXTS) == RECORDED[name]
    for text in TEXTS[:-1]:  # the last has special tokens
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen35", {"<|endoftext|>", "<|im_end|>"}),
        ("gemma-4", {"<eos>", "<turn|>", "<|tool_response>"}),
    ],
)
def test_llama_cpps_test_vocabularies_give_their_expected_tokens(name, ends):
    source = llama_cpp_source()
    path = source / "models" / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [[*map(int, line.split())] for line in Path(f"{path}.out").read_text().splitlines()]
    # Qwen's tokenizer composes accents, and llama.cpp does not.
    kept = [pair for pair in zip(texts, expected, strict=True) if is_normalized("NFC", pair[0])]
    texts, expected = map(list, zip(*kept, strict=True))
    metadata = gguf_file.read(path)[0]
    tokenizer = gguf_tokenizer.read(metadata, path)
    assert len(texts) > 40 and tokenizer.encode_all(texts, add_special_tokens=False) == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts
    assert set(map(tokenizer.backend.id_to_token, gguf_tokenizer.end_tokens(metadata, ""))) == ends


def test_the_recorded_texts_distinguish_the_pre_tokenizers():
    ways = [str(RECORDED[names[0]]) for names in gguf_tokenizer.SPLITTINGS]
    assert len(set(ways)) == len(ways)


def test_the_template_and_the_end_tokens_are_the_files():
    metadata = metadata_for("sentencepiece")
    tokenizer = gguf_tokenizer.read(metadata, "file")
    assert tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == "<user>Hi</s>"
    assert gguf_tokenizer.end_tokens(metadata, "file") == (2,)
    metadata["tokenizer.ggml.tokens"][300] = "<|eot_id|>"
    assert gguf_tokenizer.end_tokens(metadata | {"tokenizer.ggml.eom_token_id": 7}, "") == (
        2,
        7,
        300,
    )


@pytest.mark.parametrize("name", ["sentencepiece", "qwen2"])
def test_chat_markers_that_are_typed_as_normal_tokens_stay_whole(name):
    hidden = ["<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>", "[INST]", "<sys>"]
    shown, ordinary = ["<think>", "</think>"], "<table>"
    metadata = metadata_for(name)
    for token in (*hidden, *shown, ordinary):
        metadata["tokenizer.ggml.tokens"].append(token)
        metadata["tokenizer.ggml.token_type"].append(TokenType.NORMAL)
        metadata.get("tokenizer.ggml.scores", []).append(0.0)
    metadata["tokenizer.chat_template"] = "[INST]{{ messages[0].content }}<think></think>"
    metadata["tokenizer.chat_template.tool_use"] = "<sys>{{ tools }}"
    tokenizer = gguf_tokenizer.read(metadata, "file")
    ids = tokenizer.encode("".join(hidden + shown), add_special_tokens=False)
    assert ids == list(range(512, 520)) and tokenizer.decode(ids) == "<think></think>"
    assert 520 not in tokenizer.encode(ordinary)


def test_a_message_cannot_hold_the_control_tokens_that_gemma_4s_files_show():
    metadata = metadata_for("gemma4")
    metadata["tokenizer.ggml.tokens"].append("<|tool_call>")
    metadata["tokenizer.ggml.token_type"].append(TokenType.USER_DEFINED)
    metadata["tokenizer.ggml.scores"].append(0.0)
    tokenizer = gguf_tokenizer.read(metadata, "file")
    assert 512 in tokenizer.encode("<|tool_call>")
    assert 512 not in tokenizer.encode_chat([{"role": "user", "content": "<|tool_call>"}])
    written = gguf_vocabulary.metadata_of(tokenizer, 513, (2,))
    assert written["tokenizer.ggml.token_type"][512] == TokenType.USER_DEFINED


def test_a_named_template_is_read_and_written():
    metadata = metadata_for("qwen2") | {"tokenizer.chat_template": "plain"}
    tokenizer = gguf_tokenizer.read(metadata | {"tokenizer.chat_template.tool_use": "tools"}, "")
    assert (tokenizer.chat_template, tokenizer.named_templates) == ("plain", {"tool_use": "tools"})
    written = gguf_vocabulary.metadata_of(tokenizer, 512, (0,))
    assert {key: value for key, value in written.items() if "chat_template" in key} == {
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_templates": ["tool_use"],
    }


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "viking", "the pre-tokenizer 'viking', which is not implemented"),
        ("model", "t5", "the tokenizer 't5', which is not implemented"),
        ("merges", ["no such"], "damaged tokenizer"),
        ("token_type", [1], "differ in length"),
    ],
)
def test_an_unknown_or_damaged_tokenizer_is_refused_with_the_cause(key, value, cause):
    with pytest.raises(UsageError, match=cause):
        gguf_tokenizer.read(metadata_for("qwen2") | {f"tokenizer.ggml.{key}": value}, "file")


def test_a_tokenizer_that_gguf_cannot_hold_is_not_exported():
    backend = gguf_tokenizer.read(metadata_for("gpt-2"), "file").backend
    backend.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(UsageError, match="would split text otherwise"):
        gguf_vocabulary.metadata_of(Tokenizer(backend), 512, ())


def test_smollm2s_tokenizer_survives_an_export(smollm2):
    original = read_tokenizer(smollm2)
    metadata = gguf_vocabulary.metadata_of(original, 49152, (2,))
    again = gguf_tokenizer.read(metadata, "export")
    assert (
        metadata["tokenizer.ggml.pre"] == "smollm" and again.chat_template == original.chat_template
    )
    assert again.encode_all(TEXTS) == original.encode_all(TEXTS)
