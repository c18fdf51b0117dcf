import pytest

from tests.support import GGUF
from tidar_jax import TokenLogprob
from tidar_jax.checkpoints.gguf import gguf_model
from tidar_jax.serving.apis.openai.logprobs import LogprobsWriter
from tidar_jax.text.tokenizer import train_tokenizer

TEXT = "Once é 🍵 í\xad€ \N{REPLACEMENT CHARACTER} <0xE2> 日本語 ÿ\x80"


@pytest.fixture(params=["byte-level BPE", "SentencePiece"])
def tokenizer(request):
    if request.param == "SentencePiece":
        return gguf_model.read(GGUF / "llama-Q4_K_M.gguf").tokenizer
    return train_tokenizer(["Once 🍵 🍶 日本 日曜 €"] * 9, 264)  # some tokens span characters


def test_the_bytes_of_the_tokens_join_into_the_text(tokenizer):
    tokens = tokenizer.encode(TEXT, add_special_tokens=False)
    scored = [(token, TokenLogprob(-1.0, [(token, -1.0)])) for token in tokens]
    entries = LogprobsWriter(tokenizer).for_chat(scored)["content"]
    assert sum("\N{REPLACEMENT CHARACTER}" in entry["token"] for entry in entries) > 8
    joined = b"".join(bytes(entry["bytes"]) for entry in entries)
    assert joined.removeprefix(b" ") == TEXT.encode()
    assert all(entry["top_logprobs"][0]["bytes"] == entry["bytes"] for entry in entries)


def test_alternatives_that_are_parts_of_characters_stay_apart(tokenizer):
    first, second, third = tokenizer.encode("ꙮ", add_special_tokens=False)[-3:]
    scored = TokenLogprob(-3.0, [(first, -1.0), (second, -2.0)])
    [top] = LogprobsWriter(tokenizer).for_completion([(third, scored)])["top_logprobs"]
    assert top == {"bytes:\\xea": -1, "bytes:\\x99": -2, "\N{REPLACEMENT CHARACTER}": -3}
