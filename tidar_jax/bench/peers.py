"""Our AR and TiDAR against transformers in float32 and llama.cpp, on the CPU and greedily.

Neither is a dependency of ours: each takes part if it is installed.
"""

import functools
import itertools
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tidar_jax.bench import decode
from tidar_jax.bench.laps import Lap, run_lap, speed
from tidar_jax.bench.results import Results
from tidar_jax.bench.timing import take_turns
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import RUN_CONFIG
from tidar_jax.engine import runtime
from tidar_jax.engine.model import Model
from tidar_jax.engine.reply import Completion
from tidar_jax.engine.requests import Request
from tidar_jax.errors import UsageError

log = logging.getLogger(__name__)
Runner = Callable[[list[Request]], Lap]
LOOKUP_TOKENS = {"transformers": None, "prompt-lookup": 4}
PEERS = (*LOOKUP_TOKENS, "llama.cpp")
INSTALL = "pip install torch transformers gguf llama-cpp-python"


def measure(
    model: Model,
    source: str,
    requests: list[Request],
    peers: Sequence[str],
    categories: Sequence[str],
) -> Results:
    if Path(source, RUN_CONFIG).exists():
        raise UsageError(f"the peers cannot load the run folder {source}; name its backbone")
    if not runtime.on_cpu():
        raise UsageError("the peers run on the CPU, and so must we: set JAX_PLATFORMS=cpu")
    runners: dict[str, Runner] = {"AR": functools.partial(run_lap, model, {"mode": "ar"})}
    if model.can_draft:
        runners["TiDAR"] = functools.partial(run_lap, model, {"mode": "tidar"})
    ours = list(runners)
    with tempfile.TemporaryDirectory() as folder:
        longest = max(len(r.prompt) + r.options.max_new_tokens for r in requests)
        if wanted := [peer for peer in peers if peer in LOOKUP_TOKENS]:
            runners |= _if_able("transformers", lambda: _transformers(source, wanted))
        if "llama.cpp" in peers:
            runners |= _if_able("llama.cpp", lambda: _llama_cpp(source, Path(folder), longest))
        if len(runners) == len(ours):
            raise UsageError(f"this suite needs a peer: {INSTALL}")
        for runner in runners.values():
            runner(requests[:1])  # warms it up
        laps = take_turns(runners, [[request] for request in requests])
    parted = decode.differences(model, requests, {name: laps[name] for name in ours})
    results = decode.report([({}, laps)], categories, parted)
    for row in results.tables["results"]:
        ratio = speed(laps[ours[-1]]) / row["tokens/s"] if row["tokens/s"] else None
        row[f"{ours[-1]}_over_it"] = ratio
    return results


def _if_able(peer: str, load: Callable[[], dict[str, Runner]]) -> dict[str, Runner]:
    try:
        return load()
    except (ImportError, UsageError) as error:
        log.warning("Skipping %s: %s", peer, error)
        return {}


def _lap(reply: list[int], times: list[float]) -> Lap:
    """`times` has the start, and the end of each pass."""
    completion = Completion("", reply, "length", steps=len(times) - 2)
    return Lap([completion], times[1] - times[0], max(times[-1] - times[1], 1e-9))


class _Clock:
    """A transformers streamer: it is handed the prompt, and then what each pass adds."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _transformers(source: str, peers: Sequence[str]) -> dict[str, Runner]:
    import torch
    import transformers

    peer = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, use_safetensors=True
    )

    def generate(lookup: int | None, requests: list[Request]) -> Lap:
        [request], clock = requests, _Clock()
        prompt = torch.tensor([request.prompt.tolist()])
        [tokens] = peer.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=request.options.max_new_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            prompt_lookup_num_tokens=lookup,
            streamer=clock,
        ).tolist()
        return _lap(tokens[len(request.prompt) :], clock.times)

    return {name: functools.partial(generate, LOOKUP_TOKENS[name]) for name in peers}


def _llama_cpp(source: str, folder: Path, context_len: int) -> dict[str, Runner]:
    from tidar_jax.bench.llama_cpp import LlamaCpp

    stored = read_model(source)

    def generate(peer: LlamaCpp, requests: list[Request]) -> Lap:
        [request], reply, times = requests, [], [time.perf_counter()]
        tokens = peer.tokens(request.prompt.tolist())
        for token in itertools.islice(tokens, request.options.max_new_tokens):
            reply.append(token)
            times.append(time.perf_counter())
            if token in stored.config.end_tokens:
                break
        return _lap(reply, times)

    return {
        f"llama.cpp {kind}": functools.partial(
            generate, LlamaCpp(stored, kind, folder / f"{kind}.gguf", context_len)
        )
        for kind in ("F16", "Q8_0")
    }
