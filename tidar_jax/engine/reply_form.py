"""Which parts a reply may have: reasoning, tool calls and an answer."""

from tidar_jax.engine.options import DecodeOptions
from tidar_jax.text.conversation import native_call_form
from tidar_jax.text.reply_parser import ReplyForm, thinking_after
from tidar_jax.text.tools import HERMES


def reply_form(template: str, prompt_end: str, options: DecodeOptions) -> ReplyForm:
    thinking = thinking_after(template, prompt_end, asked=not options.constrained)
    if not (names := tuple(tool["name"] for tool in options.callable_tools)):
        return ReplyForm(thinking)
    calls = native_call_form(template) or HERMES
    is_free = not (options.must_call or options.answer_option)
    return ReplyForm(thinking, calls, names, calls_follow_text=is_free and bool(calls.marker))
