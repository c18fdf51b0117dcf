import dataclasses

import pytest
import tokenizers

from tests.support import GGUF
from tidar_jax.checkpoints.gguf import gguf_model
from tidar_jax.errors import UsageError
from tidar_jax.text.detokenizer import Detokenizer
from tidar_jax.text.fill_in_the_middle import infill
from tidar_jax.text.tokenizer import train_tokenizer

DEEPSEEK = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]  # noqa: RUF001


def with_tokens(tokenizer, names, special=True):
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    (backend.add_special_tokens if special else backend.add_tokens)(names)
    return dataclasses.replace(tokenizer, backend=backend)


@pytest.fixture(scope="module")
def plain():
    return train_tokenizer(["def f(x): return x"], 300)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    "names", [["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], DEEPSEEK]
)
def test_the_prompt_is_the_makers_and_a_marker_ends_the_reply(plain, names, special):
    tokenizer = with_tokens(plain, [*names, "<|file_sep|>"], special)
    prompt, stops = infill(tokenizer, "def f(", "):\n  pass")
    assert prompt == tokenizer.encode(f"{names[0]}def f({names[1]}):\n  pass{names[2]}")
    reader = Detokenizer(tokenizer, stops)
    reader.feed(tokenizer.encode("x<|file_sep|>def"))
    assert (reader.take(last=True), reader.stopped) == ("x", True)


def test_a_file_that_spells_a_marker_holds_only_text(plain):
    names = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
    tokenizer = with_tokens(plain, names)
    prompt = infill(tokenizer, "a = '<fim_middle>'", "<|endoftext|>").prompt
    assert tokenizer.decode(prompt) == "a = '<fim_middle>'<|endoftext|>"
    assert [name for name in map(tokenizer.backend.id_to_token, prompt) if name in names] == names


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["▁<PRE>", "▁<SUF>", "▁<MID>"], "<s>▁<PRE>▁a▁b▁<SUF>c▁d▁<MID>"),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "<s>[SUFFIX]c▁d[PREFIX]▁a▁b"),
    ],
)
def test_sentencepiece_puts_a_space_before_the_prefix_alone(names, expected):
    tokenizer = with_tokens(gguf_model.read(GGUF / "llama-Q4_K_M.gguf").tokenizer, names)
    prompt = infill(tokenizer, "a b", "c d").prompt
    assert "".join(map(tokenizer.backend.id_to_token, prompt)) == expected


def test_a_model_without_the_tokens_is_refused(plain):
    with pytest.raises(UsageError, match=r"suffix: .* no fill-in-the-middle tokens"):
        infill(plain, "a", "b")
