"""The options of `decode`. The command line's flags are made from the same class."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, field_validator, model_validator

from tidar_jax.decoding.logprobs import MAX_TOP
from tidar_jax.decoding.penalties import MAX_BIASES
from tidar_jax.decoding.settings import DEFAULT_ENTROPY_BOUND, NO_LIMIT, Features, LayoutName
from tidar_jax.errors import Section, validated
from tidar_jax.model.config import MAX_DRAFT_LEN
from tidar_jax.text import schemas
from tidar_jax.text.json_schema import pydantic_models
from tidar_jax.text.tools import MAX_TOOLS, Tool

MAX_STOPS, MAX_STOP_LEN = 64, 1024
MAX_SALT_LEN = 1024
MAX_PREDICTION_LEN = 500_000
DIFFUSION_OPTIONS = ("entropy_bound", "block_len", "max_passes")
ANSWER_OPTIONS = ("json_schema", "regex", "grammar")
PENALTY_OPTIONS: tuple[str, ...] = ("repetition_penalty", "frequency_penalty", "presence_penalty")
PENALTY_OPTIONS += ("logit_bias", "min_tokens")
JSON_OPTIONS = ("json_schema", "tools", "logit_bias", "chat_template_kwargs")
"""A flag or a CSV cell gives these as JSON text."""
RESERVED_TEMPLATE_VARIABLES = {"messages", "tools", "add_generation_prompt"}
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Bias = Annotated[float, Field(ge=-100, le=100)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LEN)]


class DecodeOptions(Section):
    mode: Literal["tidar", "ar", "diffusion"] | None = Field(
        default=None, description="tidar, ar or diffusion; by default tidar where drafting pays"
    )
    max_new_tokens: int = Field(
        default=256, ge=0, description="the longest reply; a constrained one has no such default"
    )
    min_tokens: int = Field(
        default=0, ge=0, le=NO_LIMIT, description="no end token or stop string comes sooner"
    )
    ignore_eos: bool = Field(default=False, description="continue after an end token")
    temperature: float = Field(default=0, ge=0, le=1e6, description="0 is greedy")
    top_k: int | None = Field(default=None, ge=-1, description="sample from the k likeliest tokens")
    top_p: float | None = Field(
        default=None, gt=0, le=1, description="then from the likeliest that make up this mass"
    )
    min_p: float = Field(
        default=0, ge=0, le=1, description="then from those at least this share of the likeliest"
    )
    repetition_penalty: float = Field(
        default=1, ge=1e-3, le=1e3, description="divides the logits of the text's tokens; 1 is off"
    )
    frequency_penalty: float = Field(
        default=0, ge=-2, le=2, description="is subtracted from a token's logit for each use"
    )
    presence_penalty: float = Field(
        default=0, ge=-2, le=2, description="is subtracted from the logits of the reply's tokens"
    )
    logit_bias: dict[NonNegativeInt, Bias] | None = Field(
        default=None, max_length=MAX_BIASES, description="what to add to logits, by token id"
    )
    seed: list[int] | int | None = Field(
        default=None, description="prompt i gets seed + i; fresh if unset"
    )
    stop: list[StopString] = Field(
        default=[], max_length=MAX_STOPS, description="a string that ends the reply"
    )
    logprobs: int | None = Field(
        default=None,
        ge=0,
        le=MAX_TOP,
        description="report each token's log-probability, and those of this many likeliest",
    )
    prompt_logprobs: int | None = Field(
        default=None, ge=0, le=MAX_TOP, description="the same for the prompt's tokens"
    )
    guidance_scale: float = Field(
        default=1, ge=-1e3, le=1e3, description="classifier-free guidance; 1 is off"
    )
    negative_prompt: Any = Field(
        default=None, description="what guidance leads away from; by default the last token alone"
    )

    json_schema: dict[str, Any] | None = Field(
        default=None, description="a JSON schema that the answer must match"
    )
    regex: str | None = Field(default=None, description="a regex that the whole answer must match")
    grammar: str | None = Field(default=None, description="a Lark or GBNF grammar for the answer")
    tools: list[dict[str, Any]] | None = Field(
        default=None, description="functions that the model may call, as in OpenAI's API"
    )
    tool_choice: Any = Field(default=None, description="auto, none, required, or a tool's name")
    parallel_tool_calls: bool = Field(default=True, description="a reply may hold several calls")

    chat_template_kwargs: dict[str, Any] | None = Field(
        default=None, description="variables for the chat template, such as enable_thinking"
    )
    continue_final_message: bool = Field(
        default=False, description="continue a chat's last message instead of starting a new one"
    )
    reasoning_effort: Effort | None = Field(
        default=None, description="for the chat template; none turns thinking off"
    )
    separate_reasoning: bool = Field(
        default=False, description="separate the model's reasoning from its answer"
    )

    prediction: str | None = Field(
        default=None,
        max_length=MAX_PREDICTION_LEN,
        description="text that the reply should mostly repeat, as a source of drafts",
    )
    draft_len: int | None = Field(
        default=None, ge=1, le=MAX_DRAFT_LEN, description="K, the tokens that a step verifies"
    )
    layout: LayoutName | None = Field(
        default=None, description="how a step spends its tokens: quadratic, linear or tree"
    )
    verify: Literal["coupled", "rejection"] = Field(
        default="coupled", description="the rule that accepts drafts: coupled or rejection"
    )
    ar_mix: float = Field(
        default=1,
        ge=0,
        le=1,
        description="below 1, mixes in the masks' logits, which changes the output",
    )

    entropy_bound: float | None = Field(
        default=None, ge=0, description=f"diffusion: nats a pass ({DEFAULT_ENTROPY_BOUND})"
    )
    block_len: int | None = Field(
        default=None, ge=1, le=MAX_DRAFT_LEN, description="diffusion: masks in a block"
    )
    max_passes: int | None = Field(
        default=None, ge=1, description="diffusion: the most passes for a block"
    )

    reuse_cache: bool = Field(
        default=True,
        description="reuse the KV cache of earlier requests, and draft from their texts",
    )
    cache_salt: str | None = Field(
        default=None,
        max_length=MAX_SALT_LEN,
        description="share the KV cache and earlier texts only among requests with this salt",
    )

    @property
    def answer_option(self) -> str | None:
        return next((name for name in ANSWER_OPTIONS if getattr(self, name) is not None), None)

    @property
    def callable_tools(self) -> list[dict[str, Any]]:
        """The functions that `tool_choice` allows."""
        functions, choice = [tool["function"] for tool in self.tools or []], self.tool_choice
        if isinstance(choice, dict):
            return [f for f in functions if f["name"] == choice["function"]["name"]]
        return [] if choice == "none" else functions

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def constrained(self) -> bool:
        return bool(self.answer_option or self.callable_tools)

    @property
    def drafts_decide_text(self) -> bool:
        """Whether the text depends on the drafts. Then no timing or neighbour may change them."""
        return self.verify == "rejection" or self.ar_mix < 1

    @property
    def penalised(self) -> list[str]:
        """The names of the penalty options that are in use."""
        fields = DecodeOptions.model_fields
        return [n for n in PENALTY_OPTIONS if getattr(self, n) not in (fields[n].default, {})]

    @property
    def features(self) -> Features:
        """What a program must support to decode with these options."""
        scored = self.logprobs is not None or self.prompt_logprobs is not None
        changes_scores = self.constrained or self.penalised or self.guidance_scale != 1
        predicts = self.prediction and self.mode != "ar"
        if scored or changes_scores or self.drafts_decide_text or predicts:
            return Features.ALL
        return Features.SAMPLING if self.temperature > 0 else Features.GREEDY

    @property
    def longest_reply(self) -> int:
        """The default limit does not apply to a constrained reply, which it would only truncate."""
        if "max_new_tokens" in self.model_fields_set:
            return self.max_new_tokens
        return NO_LIMIT if self.constrained else max(self.max_new_tokens, self.min_tokens)

    @field_validator(*JSON_OPTIONS, mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, BaseModel):
            value = pydantic_models.schema_of(value)
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not valid JSON: {error}") from None

    @field_validator(*ANSWER_OPTIONS)
    @classmethod
    def _within_limits(cls, value: Any) -> Any:
        schemas.check_size(value)
        return value

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: Any) -> Any:
        if tools and len(tools) > MAX_TOOLS:
            raise ValueError(f"exceed the limit of {MAX_TOOLS}")
        schemas.check_size(tools, schemas.MAX_TOOLS_CHARACTERS)
        functions = [validated(Tool, tool).function for tool in tools or []]
        if len({function.name for function in functions}) < len(functions):
            raise ValueError("two have the same name")
        for function in functions:
            schemas.check_size(function.parameters)
            if (function.parameters or {}).get("type", "object") != "object":
                raise ValueError(f"the parameters of {function.name} must be of type object")
        return tools

    @field_validator("tool_choice")
    @classmethod
    def _as_choice(cls, choice: Any) -> Any:
        if isinstance(choice, str) and choice.lstrip().startswith("{"):
            choice = cls._from_json(choice)
        match choice:
            case None | "auto" | "none" | "required":
                return choice
            case str(name) | {"function": {"name": str(name)}}:
                return {"type": "function", "function": {"name": name}}
        raise ValueError("must be auto, none, required, or a function by its name")

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_variables(cls, variables: Any) -> Any:
        if taken := sorted(RESERVED_TEMPLATE_VARIABLES & set(variables or ())):
            raise ValueError(f"cannot set {taken[0]}")
        return variables

    @field_validator("prediction", mode="before")
    @classmethod
    def _as_text(cls, prediction: Any) -> Any:
        """Also takes OpenAI's object, whose content is a string or a list of text parts."""
        match prediction:
            case {"type": "content", "content": str(text)}:
                return text
            case {"type": "content", "content": list(parts)}:
                texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
                if not all(isinstance(text, str) for text in texts):
                    raise ValueError("each part of its content must have a text")
                return "".join(map(str, texts))
            case dict():
                raise ValueError('must be a string, or {"type": "content", "content": ...}')
        return prediction

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [] if stop is None else [stop] if isinstance(stop, str) else stop

    @field_validator("logprobs", "prompt_logprobs", mode="before")
    @classmethod
    def _as_count(cls, logprobs: Any) -> Any:
        return None if logprobs is False else 0 if logprobs is True else logprobs

    @model_validator(mode="after")
    def _check(self) -> "DecodeOptions":
        if self.mode == "diffusion":
            if self.verify != "coupled" or self.layout:
                raise ValueError("verify and layout are not for mode 'diffusion': it has no drafts")
        else:
            for name in DIFFUSION_OPTIONS:
                if getattr(self, name) is not None:
                    raise ValueError(f"{name} needs mode 'diffusion'")
        if self.ar_mix < 1 and (self.mode in ("ar", "diffusion") or self.draft_len == 1):
            raise ValueError("ar_mix needs mode 'tidar', with a draft_len above 1")
        if self.ar_mix < 1 and self.layout not in (None, "quadratic"):
            raise ValueError("ar_mix needs layout 'quadratic', whose masks are in the same pass")
        return self

    @model_validator(mode="after")
    def _check_reply(self) -> "DecodeOptions":
        if not self.max_new_tokens and self.prompt_logprobs is None:
            raise ValueError("max_new_tokens: must be at least 1, unless the prompt is scored")
        if self.min_tokens > self.longest_reply:
            raise ValueError("min_tokens is more than max_new_tokens")
        if sum(getattr(self, name) is not None for name in ANSWER_OPTIONS) > 1:
            raise ValueError("give only one of json_schema, regex and grammar")
        if self.must_call and not self.callable_tools:
            raise ValueError("tool_choice asks for a tool that is not in tools")
        constraint = self.answer_option or ("tools" if self.callable_tools else None)
        if constraint and self.ignore_eos:
            raise ValueError(f"ignore_eos cannot go with {constraint}, which must be able to end")
        if self.mode == "diffusion" and (name := constraint or next(iter(self.penalised), None)):
            raise ValueError(f"{name} is not for mode 'diffusion', which generates out of order")
        return self


class EngineOptions(Section):
    max_rows: int | None = Field(
        default=None, ge=1, le=1024, description="rows that decode at once; a guided request is two"
    )
    cache_tokens: int | None = Field(
        default=None,
        ge=64,
        le=1 << 28,
        description="the KV cache's size; by default from the free memory",
    )
    token_budget: int | None = Field(
        default=None, ge=16, le=8192, description="the most tokens in a step"
    )


def over_defaults(defaults: dict[str, Any], given: dict[str, Any]) -> DecodeOptions:
    """A request's options, with a command's flags for those that it leaves out."""
    if given.get("mode") not in (None, "diffusion"):
        defaults = {key: value for key, value in defaults.items() if key not in DIFFUSION_OPTIONS}
    if given.keys() & ANSWER_OPTIONS:
        defaults = {key: value for key, value in defaults.items() if key not in ANSWER_OPTIONS}
    return validated(DecodeOptions, defaults | given)
