"""SentencePiece decodes a token differently at the start of a text, and adds a start token."""

import dataclasses

import pytest

from tests.chats import TEMPLATES
from tests.support import GGUF
from tidar_jax import TokenLogprob
from tidar_jax.checkpoints.gguf import gguf_model
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import make_request
from tidar_jax.engine.reply import Reply
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Transformer
from tidar_jax.serving.apis.openai.logprobs import LogprobsWriter

TEXT = "Once upon a time, é 🍵🍵 the  end"


@pytest.fixture(scope="module")
def model():
    """With no weights, since no step runs."""
    stored = gguf_model.read(GGUF / "llama-Q4_K_M.gguf")
    tokenizer = dataclasses.replace(stored.tokenizer, chat_template=TEMPLATES["no tools"])
    return Model(
        Params(Transformer(stored.config, PROMPT_LOOKUP_ONLY), {}), tokenizer, False, "", ""
    )


def streamed(model, prompt, tokens):
    reply = Reply(model, make_request(model, prompt, DecodeOptions(), 0))
    chunks = [reply.extend([token], 0, ending=None) for token in tokens]
    return "".join(chunk.text for chunk in [*chunks, reply.extend([], 0, ending="length")])


def test_prompt_and_completion_are_the_text_of_their_tokens_together(model):
    tokens = model.tokenizer.encode(TEXT)
    prompts = {cut: model.tokenizer.decode(tokens[:cut]) for cut in range(1, len(tokens))}
    whole = {cut: text for cut, text in prompts.items() if TEXT.startswith(text)}
    assert len(whole) > 8
    for cut, text in whole.items():
        assert text + streamed(model, tokens[:cut], tokens[cut:]) == TEXT
    assert streamed(model, [{"role": "user", "content": "Hi"}], tokens[1:]) == TEXT


def test_tokens_in_logprobs_keep_their_space(model):
    spaced, bare = map(model.tokenizer.backend.token_to_id, ("▁a", "a"))
    scored = [(spaced, TokenLogprob(-1.0, [(spaced, -1.0), (bare, -2.0)]))]
    writer = LogprobsWriter(model.tokenizer)
    assert writer.for_completion(scored)["top_logprobs"] == [{" a": -1, "a": -2}]
    assert writer.for_chat(scored)["content"][0]["bytes"] == list(b" a")


def test_offsets_index_the_echoed_text(model):
    tokens, writer = model.tokenizer.encode(TEXT), LogprobsWriter(model.tokenizer)
    writer.echo(model.tokenizer.decode(tokens[:6]), [(token, None) for token in tokens[:6]])
    listed = writer.for_completion([(token, None) for token in tokens[6:]])
    placed = [*zip(listed["tokens"], listed["text_offset"], strict=True)]
    assert placed[0] == ("<s>", 0) and len(placed) == len(tokens)
    assert all(TEXT.startswith(text, at) for text, at in placed[2:] if text.isascii())


def test_a_text_that_contains_the_start_token_gets_no_second(model):
    start = model.tokenizer.backend.token_to_id("<s>")
    counts = [model.tokenizer.encode(text).count(start) for text in ("a", "<s>a", "<s><s>a")]
    assert counts == [1, 1, 2]
