"""Our AR against transformers' `generate` in float32 on the CPU. It is no dependency of ours."""

import functools
import time
from pathlib import Path
from typing import Any

from tidar_jax.bench.decode import Lap, Runner, run_lap
from tidar_jax.bench.timing import take_turns
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.reply import Reply
from tidar_jax.engine.requests import Request, make_requests
from tidar_jax.errors import UsageError


class _Clock:
    """A transformers streamer: it is handed the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def race(
    model: Model, source: str, prompts: list[Any], options: DecodeOptions
) -> dict[str, list[Lap]]:
    if Path(source, "config.yaml").exists():
        raise UsageError(f"transformers cannot load the run folder {source}; name its backbone")
    try:
        import torch
        import transformers
    except ImportError as error:
        raise UsageError(f"{error}; this suite needs: pip install torch transformers") from None
    peer = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, use_safetensors=True
    )

    def generate(request: Request) -> Lap:
        prompt, clock = torch.tensor([request.prompt.tolist()]), _Clock()
        [tokens] = peer.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=options.max_new_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            streamer=clock,
        ).tolist()
        reply, (start, first, *_) = tokens[len(request.prompt) :], clock.times
        chunk = Reply(model, options).extend(reply, list(range(len(reply))), ended=True)
        assert chunk.completion
        return Lap(chunk.completion, first - start, time.perf_counter() - first)

    requests = make_requests(model, prompts, options)
    generate(requests[0])  # warms it up
    runners: dict[str, Runner] = {
        "transformers": generate,
        "AR": functools.partial(run_lap, model, 1),
    }
    return take_turns(runners, requests)
