"""`/tokenize` and `/detokenize`, with vLLM's fields."""

from pydantic import NonNegativeInt, StrictBool

from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import over_defaults
from tidar_jax.engine.prepare import chat_tokens
from tidar_jax.errors import Section, UsageError, validated
from tidar_jax.serving.openai_requests import Defaults, Json, messages_of, supported_fields

TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message", "reasoning_effort")


class TokenizeChat(Section):
    model: str | None = None
    add_special_tokens: StrictBool = False
    return_token_strs: StrictBool = False


class TokenizeText(TokenizeChat):
    prompt: str
    add_special_tokens: StrictBool = True


class Detokenize(Section):
    model: str | None = None
    tokens: list[NonNegativeInt]


def tokenize(model: Model, body: Json, defaults: Defaults) -> Json:
    """For a chat, returns the tokens that a chat completion would use, even beyond the context."""
    assert model.tokenizer
    fields, tokenizer = supported_fields(body, {}), model.tokenizer
    if "messages" in fields:
        if "prompt" in fields:
            raise UsageError("give either prompt or messages")
        messages = messages_of(fields, defaults)
        options = {key: fields.pop(key) for key in TEMPLATE_OPTIONS if key in fields}
        asked = validated(TokenizeChat, fields)
        tokens = chat_tokens(tokenizer, messages, over_defaults(defaults.options, options))
        start = tokenizer.encode("") if asked.add_special_tokens else []
        tokens = tokens if tokens[: len(start)] == start else start + tokens
    else:
        asked = text = validated(TokenizeText, fields)
        tokens = tokenizer.encode(text.prompt, add_special_tokens=text.add_special_tokens)
    names = list(map(tokenizer.backend.id_to_token, tokens)) if asked.return_token_strs else None
    context = model.params.config.context_len
    return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": names}


def detokenize(model: Model, body: Json, defaults: Defaults) -> Json:
    assert model.tokenizer
    tokens, size = validated(Detokenize, body).tokens, model.params.config.vocab_size
    if max(tokens, default=0) >= size:
        raise UsageError(f"token ids must be from 0 to {size - 1}")
    return {"prompt": model.tokenizer.decode(tokens, special_tokens=True)}
