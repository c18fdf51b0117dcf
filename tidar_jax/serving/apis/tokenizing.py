"""`/tokenize` and `/detokenize`, with vLLM's fields."""

from pydantic import Field, NonNegativeInt, StrictBool

from tidar_jax.engine.prepare import chat_tokens
from tidar_jax.errors import UsageError
from tidar_jax.serving.apis.call import Context
from tidar_jax.serving.apis.fields import Body, Json
from tidar_jax.serving.apis.openai.chat_requests import ChatBody
from tidar_jax.serving.apis.openai.decoding_fields import DecodingBody


class TokenizeChat(ChatBody):
    """Gives the tokens that a chat completion of the same body would use, however many."""

    add_special_tokens: StrictBool = False
    return_token_strs: StrictBool = False

    def reply(self, context: Context) -> Json:
        tokenizer, call = context.model.tokenizer, self.call(context)
        assert tokenizer
        tokens = chat_tokens(tokenizer, call.prompts[0], call.options)
        start = tokenizer.encode("") if self.add_special_tokens else []
        tokens = tokens if tokens[: len(start)] == start else start + tokens
        return _tokenized(context, tokens, self.return_token_strs)


class TokenizeText(DecodingBody):
    prompt: str
    add_special_tokens: StrictBool = True
    return_token_strs: StrictBool = False

    def reply(self, context: Context) -> Json:
        tokenizer = context.model.tokenizer
        assert tokenizer
        tokens = tokenizer.encode(self.prompt, add_special_tokens=self.add_special_tokens)
        return _tokenized(context, tokens, self.return_token_strs)


class Detokenize(Body):
    model: str | None = None
    tokens: list[NonNegativeInt] = Field(fail_fast=True)

    def reply(self, context: Context) -> Json:
        assert context.model.tokenizer
        if max(self.tokens, default=0) >= (size := context.model.params.config.vocab_size):
            raise UsageError(f"tokens: token ids must be from 0 to {size - 1}")
        return {"prompt": context.model.tokenizer.decode(self.tokens, special_tokens=True)}


def _tokenized(context: Context, tokens: list[int], with_names: bool) -> Json:
    assert context.model.tokenizer
    names = list(map(context.model.tokenizer.backend.id_to_token, tokens)) if with_names else None
    longest = context.model.params.config.context_len
    return {"count": len(tokens), "max_model_len": longest, "tokens": tokens, "token_strs": names}
