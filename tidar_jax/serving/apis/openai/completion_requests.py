"""The body of `/v1/completions`."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, StrictBool, StrictInt

from tidar_jax.serving.apis.call import Call, Context
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.apis.openai.decoding_fields import DecodingBody


class CompletionBody(DecodingBody):
    UNSUPPORTED: ClassVar = DecodingBody.UNSUPPORTED | {"add_special_tokens": [True]}

    prompt: Annotated[str, Field(min_length=1)] | Annotated[list[Any], Field(min_length=1)]
    """A text, token ids, or a list of either."""
    n: StrictInt = Field(default=1, ge=1)
    echo: StrictBool = False

    def call(self, context: Context) -> Call:
        defaults, prompt = context.defaults.options, self.prompt
        options = self.decode_options(defaults, {"echo": self._scoring(defaults)})
        several = isinstance(prompt, list) and isinstance(prompt[0], str | list)
        prompts = list(prompt) if several else [prompt]
        return Call(self, prompts, options, chat=False, stream=self.stream, n=self.n)

    def _scoring(self, defaults: Json) -> Json:
        """An echoed prompt has log-probabilities if the reply has, or if there is no reply."""
        top = self.given.get("logprobs", defaults.get("logprobs"))
        is_wanted = (top is not None and top is not False) or 0 in self.limits.values()
        if self.echo and is_wanted and "prompt_logprobs" not in self.given:
            return {"prompt_logprobs": top or 0}
        return {}
