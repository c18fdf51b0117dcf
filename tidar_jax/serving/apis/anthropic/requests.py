"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictBool, StrictInt, model_validator

from tidar_jax.engine.options import MAX_STOPS, DecodeOptions, StopString, over_defaults
from tidar_jax.errors import UsageError
from tidar_jax.serving.apis.anthropic import content
from tidar_jax.serving.apis.anthropic.content import BY_TYPE, Blocks, Effort, Text, Tool
from tidar_jax.serving.apis.call import Call, CallBody, Context
from tidar_jax.serving.apis.fields import Body, Json, Part, field_error
from tidar_jax.text.conversation import with_system

OTHER_OPTIONS = ("max_new_tokens", "stop", "logprobs", "prompt_logprobs")
"""The decode options for which this API has another name, or no place in its reply."""


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: StrictBool = False

    @model_validator(mode="after")
    def _check(self) -> "ToolChoice":
        if self.type == "tool" and self.name is None:
            raise field_error("name", "is required")
        return self

    def as_option(self) -> Json | str:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Body):
    HARMLESS = ("block_binding",)

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: StrictInt | None = None
    """A target and not a limit, as at Anthropic. Chat templates have no place for it."""
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Body):
    UNSUPPORTED: ClassVar = {"task_budget": []}

    effort: Effort | None = None
    format: OutputFormat | None = None


class KeepThinking(Part):
    """The one edit of the context that changes nothing. Claude Code sends it."""

    type: Literal["clear_thinking_20251015"]
    keep: Any = None

    @model_validator(mode="after")
    def _check(self) -> "KeepThinking":
        if self.keep not in ("all", {"type": "all"}):
            raise field_error("keep", 'not supported, other than as "all"')
        return self


class ContextManagement(Body):
    edits: list[Annotated[KeepThinking, BY_TYPE]] = Field(default=[], fail_fast=True)


class CountBody(CallBody):
    HARMLESS = (
        *("metadata", "cache_control", "diagnostics", "service_tier", "speed", "inference_geo"),
        *("betas", "anthropic_beta", "anthropic_version", "user_profile_id", "workspace_id"),
        *("billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"),
    )
    UNSUPPORTED: ClassVar = {
        **{key: [] for key in ("container", "compaction", "thread", *OTHER_OPTIONS)},
        # OpenAI's fields, which must not be lost in silence.
        **{key: [] for key in ("prompt", "input", "instructions", "response_format", "reasoning")},
        "mcp_servers": [[]],
        "resumption": [{"type": "disabled"}],
    }
    PASSED_ON = DecodeOptions.model_fields.keys() - set(OTHER_OPTIONS)

    messages: list[content.ByRole] = Field(min_length=1, fail_fast=True)
    system: Blocks[Text] = Field(default=[])
    tools: list[Tool] = Field(default=[], fail_fast=True)
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    """The earlier name of `output_config.format`."""
    context_management: ContextManagement | None = None
    max_tokens: Annotated[StrictInt, Field(ge=0)] | None = None
    stop_sequences: list[StopString] | None = Field(default=None, max_length=MAX_STOPS)
    seed: StrictInt | None = None
    stream: StrictBool = False

    def call(self, context: Context) -> Call:
        chat, is_prefilled = self._chat()
        given = {
            # With 0, a client only wants the prompt cached. The one token is then not shown.
            "max_new_tokens": 1 if self.max_tokens == 0 else self.max_tokens,
            "stop": self.stop_sequences,
            "seed": self.seed,
            "json_schema": self._schema(),
            "reasoning_effort": self._effort(),
            "continue_final_message": is_prefilled or None,
            **self._tool_options(),
        }
        given = {key: value for key, value in given.items() if value is not None}
        given = (self.model_extra or {}) | given | {"separate_reasoning": True}
        options = over_defaults(context.defaults.options, given)
        if self.thinking:
            switch = {"enable_thinking": self.thinking.type != "disabled"}
            variables = (options.chat_template_kwargs or {}) | switch
            options = options.model_copy(update={"chat_template_kwargs": variables})
        prompts = [with_system(chat, context.defaults.system)]
        return Call(body=self, prompts=prompts, options=options, stream=self.stream)

    def _chat(self) -> tuple[list[Json], bool]:
        """The chat, and whether it ends with the start of the reply."""
        chat = content.chat_of(self.system, self.messages)
        if chat and chat[-1] == {"role": "assistant", "content": ""}:
            chat.pop()
        if not chat:
            raise UsageError("messages: none has any content")
        if "tool_calls" in chat[-1]:
            raise UsageError(
                "messages: the last has a tool_use block, so a tool_result must follow"
            )
        return chat, chat[-1]["role"] == "assistant"

    def _schema(self) -> Json | None:
        shape = (self.output_config and self.output_config.format) or self.output_format
        return shape.json_schema if shape else None

    def _effort(self) -> str | None:
        """A system message's effort replaces the request's, and those of earlier messages."""
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        later = (m.output_config for m in self.messages if isinstance(m, content.SystemMessage))
        configs: list[Any] = [self.output_config, *later]
        return next(
            (config.effort for config in reversed(configs) if config and config.effort), None
        )

    def _tool_options(self) -> Json:
        """A built-in tool is left out, unless the request depends on it."""
        offered, choice = content.offered_tools(self.tools, self.messages), self.tool_choice
        functions = [tool.as_function() for tool in offered if tool.is_function]
        for at, tool in enumerate(self.tools):
            is_chosen = choice and choice.type == "tool" and choice.name == tool.name
            are_all_built_in = not functions and not (choice and choice.type == "none")
            if not tool.is_function and (is_chosen or are_all_built_in):
                key = "allowed_callers" if tool.type == "custom" else "type"
                raise UsageError(f"tools[{at}].{key}: {getattr(tool, key)!r:.80} is not supported")
        return {
            "tools": functions or None,
            "tool_choice": choice and choice.as_option(),
            "parallel_tool_calls": False if choice and choice.disable_parallel_tool_use else None,
        }


class MessagesBody(CountBody):
    max_tokens: Annotated[StrictInt, Field(ge=0)]
