"""A model may have a second chat template, `tool_use`, for chats with tools."""

import dataclasses
import json

import pytest

from tests.chats import TEMPLATES, TOOLS, turn
from tests.engine.test_lowering import LLAMA_8B
from tidar_jax.data.documents import Document
from tidar_jax.data.encoding import encode, tokenizer_facts
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import make_request
from tidar_jax.errors import UsageError
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Transformer
from tidar_jax.text import tools
from tidar_jax.text.tokenizer import read_tokenizer, train_tokenizer

DEFAULT, TOOL_USE = TEMPLATES["no tools"], TEMPLATES["mistral"]
CHAT = [turn("user", "Hi")]


def write_config(folder, chat_template):
    config = {"chat_template": chat_template, "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.fixture(params=["list", "files", "file beside the config"])
def tokenizer(request, tmp_path):
    train_tokenizer([], 257).save(tmp_path)
    if request.param == "list":
        named = {"tool_use": TOOL_USE, "default": DEFAULT}
        write_config(tmp_path, [{"name": name, "template": named[name]} for name in named])
        return read_tokenizer(tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(TOOL_USE)
    write_config(tmp_path, "outdated" if request.param == "files" else DEFAULT)
    if request.param == "files":
        (tmp_path / "chat_template.jinja").write_text(DEFAULT)
    return read_tokenizer(tmp_path)


def test_it_is_used_for_tools_and_only_then_also_after_saving(tokenizer, tmp_path):
    (saved := tmp_path / "saved").mkdir()
    tokenizer.save(saved)
    for loaded in (tokenizer, read_tokenizer(saved)):
        assert loaded.render_chat(CHAT, tools=TOOLS) == "The weather. The add. user: Hi|"
        assert loaded.render_chat(CHAT) == "user: Hi|"


def test_a_reply_calls_tools_in_its_form(tokenizer):
    config = dataclasses.replace(LLAMA_8B, vocab_size=257, end_tokens=(0,))
    model = Model(Params(Transformer(config, PROMPT_LOOKUP_ONLY), {}), tokenizer, False, "", "")
    request = make_request(model, CHAT, DecodeOptions(tools=TOOLS), 0)
    assert request.form.calls == tools.MISTRAL_LIST


def test_training_uses_it_and_prepares_its_data_again_if_it_changes(tokenizer):
    document = Document("", "", [*CHAT, turn("assistant", "So.")], TOOLS)
    [(tokens, *_)] = encode([document], tokenizer, [0])
    assert tokenizer.decode(tokens.tolist()).startswith("The weather. The add. user: Hi|")
    without = dataclasses.replace(tokenizer, named_templates={})
    assert tokenizer_facts(without) != tokenizer_facts(tokenizer)


def test_a_template_that_only_the_processor_has_is_found(tmp_path):
    train_tokenizer([], 257).save(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": DEFAULT}))
    assert read_tokenizer(tmp_path).render_chat(CHAT) == "user: Hi|"


def test_a_damaged_list_of_templates_is_reported(tmp_path):
    train_tokenizer([], 257).save(tmp_path)
    write_config(tmp_path, [{"name": "default"}])
    with pytest.raises(UsageError, match="chat_template must be"):
        read_tokenizer(tmp_path)
