"""Requests for every API, each with the texts that AR generates for it alone."""

import json
import random
import re
from typing import NamedTuple

from tests.chats import turn
from tests.support import story_prompts
from tidar_jax import decode

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
LIMIT_KEYS = dict.fromkeys([COMPLETIONS, CHAT, MESSAGES], "max_tokens")
LIMIT_KEYS[RESPONSES] = "max_output_tokens"
TEMPLATE = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
"""It leaves a chat a story, which the test model can continue and draft."""
FOLLOW_UP = " Then"
SAMPLING = {
    "temperature": [0, 0, 0.7, 1.5],
    "top_k": [None, None, 5],
    "top_p": [None, None, 0.8],
    "guidance_scale": [1] * 7 + [1.5],
    "reuse_cache": [True] * 7 + [False],
}


class Case(NamedTuple):
    path: str
    body: dict
    texts: list[str]
    """One for each choice."""
    follow_up: str | None = None
    """The reply to `FOLLOW_UP` as the next turn of a stored response."""


class Answer(NamedTuple):
    texts: list[str]
    usage: dict
    response: dict
    """The whole reply, or the last event of a stream that has the usage."""

    @property
    def cached_tokens(self):
        details = self.usage.get("prompt_tokens_details") or self.usage.get("input_tokens_details")
        return details["cached_tokens"] if details else self.usage["cache_read_input_tokens"]


def cases(model, count):
    rng, prompts = random.Random(0), story_prompts(model, 40)
    openings = [[], prompts[1][:32]]  # long enough to be shared in the KV cache
    for seed in range(count):
        path = list(LIMIT_KEYS)[seed % len(LIMIT_KEYS)]
        chosen = rng.sample(prompts, rng.choice([1, 1, 4]) if path == COMPLETIONS else 1)
        chosen = [rng.choice(openings) + prompt for prompt in chosen]
        yield _case(model, rng, path, chosen, seed)


def _case(model, rng, path, prompts, seed):
    sampling = {name: rng.choice(values) for name, values in SAMPLING.items()} | {"seed": seed}
    limit, stop = rng.choices([1, 3, 16, 60], [3, 3, 5, 1])[0], rng.choice([[], [], ["."]])
    options = sampling | {"mode": "ar", "reuse_cache": False, "max_new_tokens": limit, "stop": stop}

    def alone(prompts, **more):
        """One prompt at a time. Prompt i has the seed plus i, as over HTTP."""
        each = ((prompt, options | more | {"seed": seed + i}) for i, prompt in enumerate(prompts))
        return [decode(model, [prompt], **given)[0].text for prompt, given in each]

    body = sampling | {
        LIMIT_KEYS[path]: limit,
        "stop_sequences" if path == MESSAGES else "stop": stop,
    }
    if path == COMPLETIONS:
        body |= {"prompt": prompts, "logprobs": rng.choice([None] * 7 + [2])}
        return Case(path, body, alone(prompts))

    chat = [turn("user", model.tokenizer.decode(prompts[0]))]
    [text] = texts = alone([chat], separate_reasoning=True)
    if path == RESPONSES:
        longer = [*chat, turn("assistant", text), turn("user", FOLLOW_UP)]
        return Case(path, body | {"input": chat}, texts, *alone([longer], separate_reasoning=True))
    if path == CHAT and (guess := rng.choice([None, text, text.replace("e", "a"), "Not at all."])):
        body["prediction"] = {"type": "content", "content": guess}
    return Case(path, body | {"messages": chat}, texts)


def read_answer(reply, choices):
    """Reads a reply of any of the APIs, whole or streamed."""
    texts, last = [""] * choices, None
    for part in map(json.loads, re.findall(r"^data: (\{.*)", reply, re.MULTILINE) or [reply]):
        assert not part.get("error") and part.get("type") != "response.failed", part
        match part:
            case {"choices": each}:
                for choice in each:
                    said = choice.get("delta") or choice.get("message") or {}
                    texts[choice["index"]] += choice.get("text") or said.get("content") or ""
            case {"type": "response.output_text.delta", "delta": text} | {
                "type": "content_block_delta",
                "delta": {"text": text},
            }:
                texts[0] += text
            case {"object": "response", "output": items}:
                texts[0] = "".join(each["text"] for item in items for each in item["content"])
            case {"type": "message", "content": blocks}:
                texts[0] = "".join(block["text"] for block in blocks)
        if (part := part.get("response", part)).get("usage"):
            last = part
    return Answer(texts, last["usage"], last)
