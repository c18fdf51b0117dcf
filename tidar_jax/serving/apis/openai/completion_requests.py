"""The body of `/v1/completions`."""

from typing import Any, ClassVar

from pydantic import Field, StrictBool, StrictInt

from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.prepare import MAX_CHARACTERS_PER_TOKEN, PromptTooLongError
from tidar_jax.errors import UsageError
from tidar_jax.serving.apis.call import Call, Context
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.apis.openai.decoding_fields import DecodingBody
from tidar_jax.text.fill_in_the_middle import Infill, infill


class CompletionBody(DecodingBody):
    UNSUPPORTED: ClassVar = DecodingBody.UNSUPPORTED | {"add_special_tokens": [True]}

    prompt: Any
    """A text, token ids, or a list of either."""
    suffix: str = ""
    n: StrictInt = Field(default=1, ge=1)
    echo: StrictBool = False

    def call(self, context: Context) -> Call:
        defaults, prompt = context.defaults.options, self.prompt
        if not isinstance(prompt, str | list) or not (prompt or (self.suffix and prompt == "")):
            raise UsageError("prompt: give text, token ids, or a list of either")
        options = self.decode_options(defaults, {"echo": self._scoring(defaults)})
        several = isinstance(prompt, list) and isinstance(prompt[0], str | list)
        prompts: list[Any] = list(prompt) if several else [prompt]
        if self.suffix:
            tokens, stops = self._infill(context.model, prompts)
            prompts, options = [tokens], options.model_copy(update={"stop": options.stop + stops})
        return Call(self, prompts, options, chat=False, stream=self.stream, n=self.n)

    def _infill(self, model: Model, prefixes: list[Any]) -> Infill:
        assert model.tokenizer
        if self.echo or len(prefixes) > 1 or not isinstance(prefixes[0], str):
            raise UsageError("suffix: needs one prompt, as text, and no echo")
        length, context = len(prefixes[0]) + len(self.suffix), model.params.config.context_len
        if length > MAX_CHARACTERS_PER_TOKEN * context:
            raise PromptTooLongError(f"the prompt has {length} characters")
        return infill(model.tokenizer, prefixes[0], self.suffix)

    def _scoring(self, defaults: Json) -> Json:
        """An echoed prompt has log-probabilities if the reply has, or if there is no reply."""
        top = self.given.get("logprobs", defaults.get("logprobs"))
        is_wanted = (top is not None and top is not False) or 0 in self.limits.values()
        if self.echo and is_wanted and "prompt_logprobs" not in self.given:
            return {"prompt_logprobs": top or 0}
        return {}
