"""Decides which parts a reply may have: reasoning, tool calls and an answer."""

from tidar_jax.engine.grammars.grammar import schemas_of
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.errors import UsageError
from tidar_jax.text import harmony
from tidar_jax.text.chat import Messages
from tidar_jax.text.conversation import native_call_form
from tidar_jax.text.reply_parser import (
    THOUGHT_CHANNEL,
    ReplyForm,
    last_thinking_marker,
    thinking_after,
)
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.text.tools import HARMONY, HERMES


def reply_form(
    tokenizer: Tokenizer, last_tokens: list[int], chat: Messages | None, options: DecodeOptions
) -> ReplyForm | None:
    """The form of the reply to a prompt that ends with these tokens. None if it is plain text."""
    template = tokenizer.template_for(options.callable_tools) or ""
    separate = bool(options.constrained or options.separate_reasoning or options.reasoning_effort)
    # Without their markers, the names of channels would run into the text.
    separate |= bool(chat) and (harmony.is_in(template) or THOUGHT_CHANNEL[0] in template)
    if not separate and not (
        options.stop and chat
    ):  # a stop string does not end a chat's reasoning
        return None

    prompt_end = tokenizer.decode(last_tokens, special_tokens=True)
    if chat and options.continue_final_message and harmony.is_in(template):
        prompt_end = harmony.CHANNEL + harmony.FINAL + harmony.MESSAGE
    elif chat and options.continue_final_message:
        prompt_end = last_thinking_marker(str(chat[-1].get("content"))) or prompt_end
    is_free = not (options.must_call or options.answer_option)
    channels = harmony.channels_after(prompt_end, tokenizer.backend.token_to_id)
    thinking = None if channels else thinking_after(template, prompt_end, separate and is_free)
    if not options.constrained:
        return ReplyForm(
            thinking, keeps_reasoning_in_text=not (separate or channels), channels=channels
        )

    if channels and channels.begun == harmony.FINAL and options.must_call:
        raise UsageError("tool_choice: this model cannot call a tool once its answer has begun")
    answer, tools = schemas_of(options)
    native = HARMONY if channels else native_call_form(template)
    if native is None or (native == HARMONY and not channels):
        native = HERMES
    calls, after_text = native if tools else None, bool(tools) and is_free
    return ReplyForm(
        thinking, calls, tools, after_text, answer, has_grammar=True, channels=channels
    )
