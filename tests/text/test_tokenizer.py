import dataclasses
import json

import pytest
from tokenizers.processors import TemplateProcessing

from tests.support import TINY
from tidar_jax.engine.prepare import encode
from tidar_jax.errors import UsageError
from tidar_jax.text.chat import render
from tidar_jax.text.tokenizer import END_OF_TEXT, read_tokenizer, train_tokenizer

CHAT = [{"role": "user", "content": "<b>{{ 7 * 7 }}"}]
TEMPLATE = "{{ bos_token }}{% generation %}{{ messages[0].content }}{% endgeneration %}"


@pytest.fixture
def tokenizer():
    return train_tokenizer(["the cat sat on the mat"] * 3, 300)


def test_a_trained_tokenizer_encodes_any_text(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    text = " naïve 猫\n"
    assert read_tokenizer(tmp_path).decode(tokenizer.encode(text)) == text
    assert len(tokenizer.encode("the cat")) == 2


@pytest.mark.parametrize("kept_as", ["string", "list", "file"])
def test_a_template_from_any_file_adds_the_start_token_once(tokenizer, tmp_path, kept_as):
    tokenizer.backend.post_processor = TemplateProcessing(
        f"{END_OF_TEXT} $A", special_tokens=[(END_OF_TEXT, 0)]
    )
    tokenizer.backend.enable_truncation(2)
    tokenizer.save(tmp_path)
    named = [{"name": "tools", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    template = {"string": TEMPLATE, "list": named, "file": "outdated"}[kept_as]
    settings = {"chat_template": template, "bos_token": {"content": END_OF_TEXT}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    if kept_as == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    loaded = read_tokenizer(tmp_path)
    ids = encode(CHAT, loaded, dataclasses.replace(TINY, vocab_size=300)).tolist()
    assert ids == loaded.encode(CHAT[0]["content"]) and ids.count(0) == 1
    assert loaded.decode(ids) == CHAT[0]["content"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_templates_run_in_a_sandbox_and_may_refuse(template, cause):
    with pytest.raises(UsageError, match=cause):
        render(template, CHAT, {})


def test_special_tokens_come_from_the_file_that_transformers_prefers(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "the"}')
    assert read_tokenizer(tmp_path).special_tokens == {"eos_token": "the"}

    size = tokenizer.backend.get_vocab_size()
    added = {size: {"content": "<end>", "special": True}, 0: {"content": END_OF_TEXT}}
    settings = {"eos_token": "<end>", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    loaded = read_tokenizer(tmp_path)
    assert loaded.special_tokens == {"eos_token": "<end>"}
    assert loaded.encode(f"<end>{END_OF_TEXT}") == [size, 0]
