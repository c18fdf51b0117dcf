"""Reads `answers.given`: distillation data that the user already has, such as a server's logs."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.data import recorded, sources
from tidar_jax.data.documents import document_of, is_chat
from tidar_jax.data.encoding import undated
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import PROMPT_END, PromptTooLongError, encode
from tidar_jax.errors import UsageError, validated
from tidar_jax.text.chat import REASONING_KEYS
from tidar_jax.text.conversation import plain_turn
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.generation import Example

log = logging.getLogger(__name__)
PROMPT_KEYS = ("messages", "prompt", "conversations", "instruction")
REPLY_KEYS = ("reply", "token_ids", "completion", "response", "text")
NO_REPLY = "Skipped %d rows of %s that have no text as their reply, or a tool call or a weight of 0"
OTHER_TOKENIZER = "%d rows of %s were recorded with another tokenizer, so their text is used"


class GivenReply(NamedTuple):
    prompt: list[int]
    reply: list[int]
    chat: list[dict[str, Any]] | None
    """The prompt's messages, if it is a chat."""


def read_examples(model: StoredModel, config: TrainConfig) -> list[Example]:
    """Returns the first `answers.count` examples, each truncated to `data.seq_len`."""
    assert config.answers.given
    examples: list[Example] = []
    notes: Counter[str] = Counter()
    mixture, seq_len = config.answers.given, config.data.seq_len
    for source, share in zip(mixture, sources.shares(mixture, config.answers.count), strict=True):
        enough = len(examples) + share
        for prompt, reply, _ in given_replies(model, source, seq_len - 2, notes, "data.seq_len"):
            examples.append(Example.of(prompt, reply[: seq_len - len(prompt)]))
            if len(examples) == enough:
                log.info("answers.count takes the first %d rows of %s", share, source.source)
                break
    report(notes, "answers.given")
    if not examples:
        raise UsageError("answers.given has no reply to learn from")
    return examples


def given_replies(
    model: StoredModel,
    source: sources.Source,
    longest: int,
    notes: Counter[str],
    limit: str = "the model's context",
) -> Iterator[GivenReply]:
    """Yields the rows that have a reply, and a prompt of at most `longest` tokens, which messages
    call `limit`. `notes` counts the others, by the warning that `report` gives."""
    for where, row in sources.read_rows(source):
        try:
            if recorded.VERSION_KEY in row:
                given = _from_recording(model, row, longest, notes)
            else:
                given = _from_log(model, row, longest)
        except PromptTooLongError:
            notes[f"Skipped %d rows of %s that have a prompt that fills {limit}"] += 1
            continue
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
        if given.reply:
            yield given
        else:
            notes[NO_REPLY] += 1


def report(notes: Counter[str], name: str) -> None:
    for warning, count in notes.items():
        log.warning(warning, count, name)


def _from_recording(
    model: StoredModel, row: dict[str, Any], longest: int, notes: Counter[str]
) -> GivenReply:
    if not model.tokenizer:
        raise UsageError("a recording needs a model with a tokenizer")
    document = document_of({"messages": row.get("messages")}, "it", ["messages"])
    chat = document.content if document and is_chat(document.content) else None
    if exact := recorded.exact_tokens(row, model.tokenizer):
        prompt, reply = (
            encode(ids, None, model.config, longest) for ids in (exact[0], exact[1][:longest])
        )
        return GivenReply(prompt.tolist(), reply.tolist(), chat)
    notes[OTHER_TOKENIZER] += 1
    continues_turn = chat and chat[-1]["role"] == "assistant"
    if row.get("tool_calls") or continues_turn or not (chat or str(row.get("prompt")).strip()):
        return GivenReply([], [], None)
    return _from_log(model, row | {"token_ids": None}, longest)


def _from_log(model: StoredModel, row: dict[str, Any], longest: int) -> GivenReply:
    document = document_of(row, "it", PROMPT_KEYS)
    row, prompt = {key.lower(): row[key] for key in row}, document and document.content
    # A batch file's output has `reply_text` where its input had a `text`, and so on.
    row |= {key.removeprefix("reply_"): row[key] for key in row if key.startswith("reply_")}
    reply = next((row[key] for key in REPLY_KEYS if row.get(key) is not None), None)
    last = row
    if prompt and is_chat(prompt) and prompt[-1]["role"] == "assistant":
        prompt, last = prompt[:-1], plain_turn(prompt[-1], "the reply")
        reply = "" if last.get("tool_calls") or last.get("weight") == 0 else last["content"]
    if document is None or reply is None:
        raise UsageError(
            "each row needs `messages` that end with the assistant's, or a `prompt` or `messages` "
            f"with one of {', '.join(REPLY_KEYS)}"
        )
    tokenizer = undated(model.tokenizer)
    options = validated(DecodeOptions, {"tools": document.tools})
    prompt_ids = encode(prompt, tokenizer, model.config, longest, options).tolist()
    chat = prompt if is_chat(prompt) else None
    if isinstance(reply, str) and tokenizer:
        if reply and chat:
            reasoning = next(filter(None, map(last.get, REASONING_KEYS)), None)
            ids = _chat_reply(
                tokenizer, tokenizer.template_for(document.tools), prompt_ids, reasoning, reply
            )
        else:
            ids = tokenizer.encode(reply, add_special_tokens=False)
        end = tokenizer.eos_token_id
        has_ended = ids and row.get("finish_reason") != "length" and end in model.config.end_tokens
        return GivenReply(prompt_ids, [*ids, end] if has_ended and end is not None else ids, chat)
    if not isinstance(reply, list) or (reply and is_chat(reply)):
        raise UsageError("a reply is token ids, or text if the model has a tokenizer")
    ids = encode(reply[:longest], None, model.config).tolist() if reply else []
    return GivenReply(prompt_ids, ids, chat)


def _chat_reply(
    tokenizer: Tokenizer, template: str | None, prompt: list[int], reasoning: Any, reply: str
) -> list[int]:
    """Encodes a reply as the model generated it, after any reasoning that was logged separately."""
    prompt_end = tokenizer.decode(prompt[-PROMPT_END:], special_tokens=True)
    thought = reasoning.strip() if isinstance(reasoning, str) else ""
    return tokenizer.encode_reply(template or "", prompt_end, thought, reply)
