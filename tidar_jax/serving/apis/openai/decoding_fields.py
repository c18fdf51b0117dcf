"""The fields that OpenAI's three APIs share, and their translation into decode options."""

import sys
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, field_validator

from tidar_jax.decoding.settings import NO_LIMIT
from tidar_jax.engine.options import DecodeOptions, over_defaults
from tidar_jax.errors import UsageError
from tidar_jax.serving.apis.call import CallBody
from tidar_jax.serving.apis.fields import Body, Json, Part
from tidar_jax.serving.apis.openai import other_servers
from tidar_jax.serving.apis.openai.content import flattened
from tidar_jax.text.lark_patterns import literal

LIMIT_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
ALIASES = dict.fromkeys(LIMIT_KEYS, "max_new_tokens") | {
    "repeat_penalty": "repetition_penalty",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
}
"""Other names for our options."""
UNSET: Json = {"seed": -1, "grammar": "", "stop": ""}
"""What clients of llama.cpp send for an option that they do not set."""
ANY_OBJECT = {"type": "object"}
FILTERS = ("top_k", "top_p", "min_p")
Limit = Annotated[StrictInt, Field(ge=-1)]


class ResponseFormat(Part):
    HARMLESS = ("name", "description", "strict")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = Field(default=None, alias="schema")

    def options(self, where: str) -> Json:
        if self.type == "json_schema" and self.json_schema is None:
            raise UsageError(f"{where}: the type json_schema needs a schema")
        if self.type == "json_object":
            return {"json_schema": self.json_schema or ANY_OBJECT}
        return {} if self.type == "text" else {"json_schema": self.json_schema}


AnyResponseFormat = Annotated[ResponseFormat, BeforeValidator(lambda given: flattened(given))]


class StructuredOutputs(Body):
    """vLLM's constraints."""

    HARMLESS = ("disable_fallback", "disable_any_whitespace")
    UNSUPPORTED: ClassVar = {
        "structural_tag": [],
        "whitespace_pattern": [""],
        "disable_additional_properties": [False],
    }

    json_schema: Json | str | None = Field(default=None, alias="json")
    json_object: StrictBool = False
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = None

    def options(self) -> Json:
        given = {"json_schema": ANY_OBJECT} if self.json_object else {}
        given |= self.model_dump(include={"json_schema", "regex", "grammar"}, exclude_none=True)
        return given | _one_of(self.choice)


class StreamOptions(Body):
    HARMLESS = ("include_obfuscation",)
    UNSUPPORTED: ClassVar = {"continuous_usage_stats": [False]}

    include_usage: StrictBool = False
    include_drafts: StrictBool = False
    """Sends an event for every step, which says what part of its text was accepted drafts."""


class DecodingBody(CallBody):
    """Any decode option may also be given by its own name."""

    PASSED_ON = (*DecodeOptions.model_fields, *ALIASES)
    HARMLESS: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "client_metadata", "safety_identifier", "service_tier", "store"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "verbosity"),
        *other_servers.HARMLESS,
    )
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = other_servers.UNSUPPORTED | {
        "audio": [],
        "best_of": [1],
        "echo": [False],
        "function_call": ["none"],
        "functions": [[]],
        "modalities": [["text"]],
        "moderation": [],
        "n": [1],
        "n_cmpl": [1],
        "suffix": [""],
        "top_logprobs": [0],
        "web_search_options": [],
        # One route's prompt must not be lost on another.
        **{key: [] for key in ("prompt", "messages", "input", "instructions", "system")},
        **{key: [] for key in ("previous_response_id", "text", "reasoning", "thinking")},
    }

    stream: StrictBool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    max_output_tokens: Limit | None = None
    max_new_tokens: Limit | None = None
    n_predict: Limit | None = None
    response_format: AnyResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_choice: list[str] | None = None
    cache_prompt: StrictBool = True
    repeat_last_n: StrictInt = -1
    penalize_nl: StrictBool = True
    samplers: list[str] | None = None

    @field_validator("samplers")
    @classmethod
    def _in_a_usual_order(cls, samplers: list[str]) -> list[str]:
        """Clients of llama.cpp send its default order, with the temperature last, unasked."""
        ours = [name for name in samplers if name in ("temperature", *FILTERS)]
        if samplers and ours not in (["temperature", *FILTERS], [*FILTERS, "temperature"]):
            raise ValueError(f"the order is always temperature, {', '.join(FILTERS)}")
        return samplers

    @property
    def limits(self) -> dict[str, int]:
        """The limits on the reply's length, by the names that the client gave them."""
        return {
            key: self.given[key] for key in (*LIMIT_KEYS, "max_new_tokens") if key in self.given
        }

    def decode_options(self, defaults: Json, translated: dict[str, Json]) -> DecodeOptions:
        """`translated` holds the options that the subclass's own fields set, by those fields."""
        limits = self.limits
        by_name = {key: NO_LIMIT if limit == -1 else limit for key, limit in limits.items()}
        by_name |= {k: v for k, v in (self.model_extra or {}).items() if v != UNSET.get(k)}
        by_field = {key: {ALIASES.get(key, key): value} for key, value in by_name.items()}
        given = _merged(by_field | self._shared_options() | translated)

        if given.get("max_new_tokens") == 0 and "prompt_logprobs" not in given:
            raise UsageError(f"{next(iter(limits))}: must be above 0, unless the prompt is scored")
        if isinstance(given.get("seed"), list):
            raise UsageError("seed: a request takes one seed")
        if self.repeat_last_n == 0 and "repetition_penalty" in given:
            given["repetition_penalty"] = 1
        if self.repeat_last_n > 0 and given.get("repetition_penalty", 1) != 1:
            raise UsageError("repeat_last_n: the penalty covers the whole text, so give -1")
        if not self.penalize_nl and given.get("repetition_penalty", 1) != 1:
            raise UsageError("penalize_nl: the penalty covers newlines too, so give true")
        if given.get("top_p") == 0:  # OpenAI treats 0 as "only the most likely token"
            given["top_p"] = sys.float_info.epsilon
        if isinstance(given.get("logit_bias"), list):
            given["logit_bias"] = _biases(given["logit_bias"])
        # Diffusion mode has no penalties, even if the model recommends one.
        if given.get("mode") == "diffusion":
            given.setdefault("repetition_penalty", 1)
        return over_defaults(defaults, given)

    def _shared_options(self) -> dict[str, Json]:
        form, structured = self.response_format, self.structured_outputs
        return {
            "response_format": form.options("response_format") if form else {},
            "structured_outputs": structured.options() if structured else {},
            "guided_choice": _one_of(self.guided_choice),
            "cache_prompt": {} if self.cache_prompt else {"reuse_cache": False},
        }


def _merged(by_field: dict[str, Json]) -> Json:
    """Several fields may set one option, but only to one value."""
    options: Json = {}
    set_by: dict[str, str] = {}
    for field, given in by_field.items():
        for name, value in given.items():
            if name in options and options[name] != value:
                raise UsageError(f"{field}: disagrees with {set_by[name]}; give only one of them")
            options[name], set_by[name] = value, field
    return options


def _one_of(choices: list[str] | None) -> Json:
    return {"regex": "|".join(map(literal, choices))} if choices else {}


def _biases(pairs: list[Any]) -> dict[int, Any]:
    """llama.cpp's form: pairs of a token and its bias, where false bans the token."""
    if not all(isinstance(p, list) and len(p) == 2 and type(p[0]) is int for p in pairs):
        raise UsageError("logit_bias: give an object, or pairs of a token id and its bias")
    return {token: -100 if bias is False else bias for token, bias in pairs}
