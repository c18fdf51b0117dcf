"""A log's replies are learned as the model wrote them."""

import dataclasses

import pytest

from tests.chats import CHATML, turn
from tests.support import GGUF
from tidar_jax.checkpoints.gguf import gguf_model
from tidar_jax.files import write_log
from tidar_jax.text.tokenizer import train_tokenizer
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.distillation.given_examples import read_examples

ASKED, THOUGHT = turn("user", "Why?"), "<think>\nHm\n</think>\n\nSo."


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [ASKED, turn("assistant", "So.", thinking="Hm")]}, THOUGHT),
        ({"messages": [ASKED], "text": "So.", "reasoning": "Hm"}, THOUGHT),
        ({"messages": [ASKED], "text": "the user's column", "reply_text": "So."}, "So."),
        ({"messages": [ASKED, turn("assistant", "<|im_end|>So.")]}, "<|im_end|>So."),
    ],
)
def test_a_reply_has_its_reasoning_and_no_control_token(row, expected, tmp_path):
    tokenizer = dataclasses.replace(train_tokenizer([], 257), chat_template=CHATML)
    tokenizer.backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    write_log(path := tmp_path / "log.jsonl", [row])
    config = read_config("drafter", {"model.pretrained": "any", "answers.given": str(path)})
    model = dataclasses.replace(gguf_model.read(GGUF / "llama-Q4_K_M.gguf"), tokenizer=tokenizer)
    [(tokens, prompt_len)] = read_examples(model, config)
    assert tokenizer.decode(tokens[prompt_len:].tolist()) == expected
