"""Decides which parts a reply may have: reasoning, tool calls and an answer."""

from tidar_jax.engine.grammars.grammar import schemas_of
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.text.conversation import native_call_form
from tidar_jax.text.reply_parser import ReplyForm, thinking_after
from tidar_jax.text.tools import HERMES


def reply_form(template: str, prompt_end: str, options: DecodeOptions) -> ReplyForm:
    is_free = not (options.must_call or options.answer_option)
    separate = bool(options.constrained or options.separate_reasoning or options.reasoning_effort)
    thinking = thinking_after(template, prompt_end, asked=separate and is_free)
    if not options.constrained:
        return ReplyForm(thinking, keeps_reasoning_in_text=not separate)
    answer, tools = schemas_of(options)
    calls = (native_call_form(template) or HERMES) if tools else None
    return ReplyForm(thinking, calls, tools, bool(calls) and is_free, answer, has_grammar=True)
