"""Benchmarks our AR and TiDAR against transformers in float32 and llama.cpp, on the CPU.

Neither is a dependency. Each is included if it is installed.
"""

import dataclasses
import functools
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tidar_jax import device
from tidar_jax.bench import decode
from tidar_jax.bench.laps import Lap, replies, run_lap, speed
from tidar_jax.bench.results import Results, Table
from tidar_jax.checkpoints.gguf import gguf_export
from tidar_jax.checkpoints.sources import gguf_path, kind_of, read_model
from tidar_jax.checkpoints.stored import RUN_CONFIG
from tidar_jax.engine.forward import next_token_logprobs
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.reply import Completion
from tidar_jax.engine.request import Request
from tidar_jax.engine.timing import take_turns
from tidar_jax.errors import UsageError
from tidar_jax.model.host_weights import Deferred, is_weight
from tidar_jax.model.quantization import quantized
from tidar_jax.progress import progress

log = logging.getLogger(__name__)
Runner = Callable[[list[Request]], Lap]
LOOKUP_TOKENS = {"transformers": None, "prompt-lookup": 4}
LLAMA_CPP = ("llama.cpp", "llama.cpp-flash", "llama.cpp-lookup", "llama.cpp-draft")
"""Plain; with flash attention; with its binding's prompt lookup; and with a draft model."""
PEERS = (*LOOKUP_TOKENS, *LLAMA_CPP)
DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTALL = "pip install torch transformers llama-cpp-python"


class Sources(NamedTuple):
    model: str
    quantize: str | None
    draft_model: str


def measure(
    model: Model,
    sources: Sources,
    requests: list[Request],
    peers: Sequence[str],
    categories: Sequence[str],
    rows: int = 1,
) -> Results:
    """Runs the comparison, decoding `rows` prompts at a time."""
    if rows > 1 and not set(peers) <= set(LLAMA_CPP[:2]):
        raise UsageError(f"--batch-size needs --against with {' or '.join(LLAMA_CPP[:2])} alone")
    if Path(sources.model, RUN_CONFIG).exists():
        raise UsageError(f"the peers cannot load the run folder {sources.model}; name its backbone")
    if not device.current().is_host:
        raise UsageError("the peers run on the CPU, and so must we: set JAX_PLATFORMS=cpu")
    ours = {"AR": "ar", "TiDAR": "tidar"}
    runners: dict[str, Runner] = {
        name: functools.partial(run_lap, model, {"mode": mode}) for name, mode in ours.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        longest = max(len(r.prompt) + r.options.max_new_tokens for r in requests)
        if wanted := [peer for peer in peers if peer in LOOKUP_TOKENS]:
            runners |= _load_or_skip("transformers", _transformers, sources.model, wanted)
        for peer in (peer for peer in peers if peer in LLAMA_CPP):
            runners |= _load_or_skip(
                peer, llama_cpp_runners, peer, model, sources, Path(folder), longest, rows
            )
        if len(runners) == len(ours):
            raise UsageError(f"this suite needs a peer: {INSTALL}")
        for runner in runners.values():
            runner(requests[:1])  # warms it up
        laps = take_turns(
            runners, [requests[at : at + rows] for at in range(0, len(requests), rows)]
        )

    diverged = decode.differences(model, requests, {name: laps[name] for name in ours})
    results = decode.report([({}, laps)], categories, diverged)
    prompt_tokens = sum(len(request.prompt) for request in requests)
    for row in results.tables["results"]:
        mode_laps = laps[row["mode"]]
        row["TiDAR_over_it"] = _ratio(laps["TiDAR"], mode_laps)
        if rows > 1:
            seconds = sum(lap.first_token_seconds + lap.decode_seconds for lap in mode_laps)
            row["tokens/s_with_prefill"] = sum(map(len, replies(mode_laps))) / seconds
        row["prefill_tokens/s"] = prompt_tokens / sum(lap.first_token_seconds for lap in mode_laps)
    for row in results.tables.get("categories", ()):
        chosen = [index for index, label in enumerate(categories) if label == row["category"]]
        both = ([laps[name][index] for index in chosen] for name in ("TiDAR", row["mode"]))
        row["TiDAR_over_it"] = _ratio(*both)
    if "llama.cpp" in laps and rows == 1 and not requests[0].options.temperature:
        results.tables["agreement"] = _agreement(model, requests, replies(laps["llama.cpp"]))
    return results


def _ratio(ours: list[Lap], theirs: list[Lap]) -> float | None:
    return speed(ours) / speed(theirs) if speed(theirs) else None


def _agreement(model: Model, requests: list[Request], theirs: list[list[int]]) -> Table:
    """Compares next tokens along llama.cpp's text, since free-running texts diverge for good."""
    same = []
    for request, reply in progress(zip(requests, theirs, strict=True), "Scoring", len(theirs)):
        logprobs = next_token_logprobs(model.params, np.append(request.prompt, reply)[:-1])
        same += list(logprobs[-len(reply) :].argmax(-1) == reply)
    return [
        {
            "along_the_text_of": "llama.cpp",
            "tokens": len(same),
            "same_next_token": f"{np.mean(same):.1%}",
        }
    ]


def _load_or_skip(
    peer: str, load: Callable[..., dict[str, Runner]], *args: Any
) -> dict[str, Runner]:
    try:
        return load(*args)
    except (ImportError, UsageError) as error:
        log.warning("Skipping %s: %s", peer, error)
        return {}


def _lap(reply: list[int], times: list[float]) -> Lap:
    """Builds a lap from `times`: the start, and then the end of each pass."""
    completion = Completion("", reply, "length", steps=len(times) - 2)
    return Lap([completion], times[1] - times[0], max(times[-1] - times[1], 1e-9))


class _Clock:
    """A transformers streamer that records when the prompt and each pass's tokens arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _transformers(source: str, peers: Sequence[str]) -> dict[str, Runner]:
    if kind_of(source) == "gguf":
        raise UsageError("it would dequantise a GGUF file's weights; name the original model")
    import torch
    import transformers

    peer = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, use_safetensors=True
    )

    def generate(lookup: int | None, requests: list[Request]) -> Lap:
        [request], clock = requests, _Clock()
        prompt = torch.tensor([request.prompt.tolist()])
        sampling = {
            "do_sample": True,
            "temperature": request.options.temperature,
            "top_k": 0,
            "top_p": 1,
        }
        [tokens] = peer.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=request.options.max_new_tokens,
            **(sampling if request.options.temperature else {"do_sample": False}),
            repetition_penalty=1.0,
            prompt_lookup_num_tokens=lookup,
            streamer=clock,
        ).tolist()
        return _lap(tokens[len(request.prompt) :], clock.times)

    return {name: functools.partial(generate, LOOKUP_TOKENS[name]) for name in peers}


def llama_cpp_runners(
    peer: str, model: Model, sources: Sources, folder: Path, context_len: int, rows: int
) -> dict[str, Runner]:
    """llama.cpp on the same GGUF file or, for a full-precision model, in F16 and in Q8_0."""
    from tidar_jax.bench.llama_cpp import LlamaCpp, prompt_lookup

    propose = prompt_lookup if peer.endswith("lookup") else None
    if peer.endswith("draft"):
        small = LlamaCpp(_gguf_of(sources.draft_model, "int8", folder / "draft.gguf"), context_len)
        if small.vocab_size != model.params.config.vocab_size:
            raise UsageError(f"{sources.draft_model} has another vocabulary; give --draft-model")
        propose = small.propose

    def generate(engine: LlamaCpp, requests: list[Request]) -> Lap:
        [request], reply, times = requests, list[int](), [time.perf_counter()]
        options, ends = request.options, model.params.config.end_tokens
        for added in engine.steps(
            request.prompt.tolist(), options.temperature, request.seed, propose
        ):
            times.append(time.perf_counter())
            for token in added:
                reply.append(token)
                if token in ends or len(reply) == options.max_new_tokens:
                    return _lap(reply, times)
        raise AssertionError("its steps never end")

    def together(engine: LlamaCpp, requests: list[Request]) -> Lap:
        options, prompts = requests[0].options, [request.prompt.tolist() for request in requests]

        def ended(reply: list[int]) -> bool:
            return (
                reply[-1] in model.params.config.end_tokens or len(reply) == options.max_new_tokens
            )

        start = time.perf_counter()
        passes = engine.together(prompts, options.temperature, requests[0].seed, ended)
        written, first = next(passes), time.perf_counter()
        for _ in passes:
            pass
        done = [Completion("", reply, "length", steps=len(reply) - 1) for reply in written]
        return Lap(done, first - start, max(time.perf_counter() - first, 1e-9))

    kinds = {peer: sources.quantize}
    if not model.params.quantized and kind_of(sources.model) != "gguf":
        kinds = {f"{peer} F16": None, f"{peer} Q8_0": "int8"}
    engines = {
        name: LlamaCpp(
            _gguf_of(sources.model, quantize, folder / f"{quantize}.gguf"),
            context_len,
            flash_attention=peer.endswith("flash"),
            rows=rows,
        )
        for name, quantize in kinds.items()
    }
    return {
        name: functools.partial(together if rows > 1 else generate, engine)
        for name, engine in engines.items()
    }


def _gguf_of(source: str, quantize: str | None, path: Path) -> Path:
    """The source's GGUF file or, if it has none, an export without a tokenizer at `path`."""
    if kind_of(source) == "gguf" and not quantize:
        return gguf_path(source)
    if not path.exists():
        stored = read_model(source)
        backbone = jax.tree.map(_as_float16, stored.backbone, is_leaf=is_weight)
        if quantize:
            backbone = quantized(stored.backbone, stored.config, quantize)
        # The caller checks end tokens itself. An export's context cannot exceed a sliding window.
        windows = [spec.mixer.window for spec in stored.config.layer_specs if spec.mixer.window]
        context_len = min([stored.config.context_len, *windows])
        config = dataclasses.replace(stored.config, end_tokens=(), context_len=context_len)
        bare = dataclasses.replace(stored, config=config, backbone=backbone, tokenizer=None)
        gguf_export.write(bare, path)
    return path


def _as_float16(weight: Any) -> Any:
    read = functools.partial(np.asarray, weight, np.float16)
    return Deferred(weight.shape, "float16", read) if len(weight.shape) == 2 else weight
