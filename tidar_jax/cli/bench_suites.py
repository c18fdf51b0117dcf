"""The suites of `tidar bench`: the flags of each, and the call that they translate to."""

import argparse
import functools
import itertools
from typing import Any, get_args

from tidar_jax import device
from tidar_jax.bench import cache, ceiling, decode, peers, quantization, refill, slots
from tidar_jax.bench.results import Results
from tidar_jax.cli import flags
from tidar_jax.cli.printing import side_by_side
from tidar_jax.data.sources import Source, read_prompts, read_rows
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.loading.model import Model, load
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import encode, make_request, make_requests
from tidar_jax.engine.request import Request
from tidar_jax.errors import UsageError, validated
from tidar_jax.model.config import MAX_DRAFT_LEN
from tidar_jax.model.quantization import Quantization, check_quantization

SAMPLING = ["temperature", "top_k", "top_p"]
MAX_PROMPT_LEN, MIN_BATCHES = 1 << 20, 2


def add_suites(add_suite: Any) -> None:
    def several(suite: Any, flag: str, kind: Any, default: Any, purpose: str, **more: Any) -> None:
        suite.add_argument(flag, type=kind, nargs="+", default=default, help=purpose, **more)

    race = add_suite("decode", "AR and TiDAR on the same prompts", _decode)
    _add_prompt_flags(race, [*SAMPLING[1:], "negative_prompt", "json_schema"])
    several(race, "--draft-len", flags.positive, [None], "each K to time")
    several(race, "--layout", str, [None], "each layout to time")
    several(race, "--temperature", float, [0], "one comparison for each value")
    several(race, "--guidance-scale", float, [1], "one comparison for each value")
    several(race, "--batch-size", flags.positive, [1], "one comparison for each value")
    race.add_argument("--against", help="another model with the same tokenizer, to time as well")
    race.add_argument("--show", action="store_true", help="print the first replies side by side")

    suite = add_suite("slots", "the time of a step against its token count", _slots)
    several(
        suite, "--tokens", flags.positive, [1, 2, 4, 6, 8, 12, 16], "counts of tokens in the step"
    )
    several(suite, "--prefix", flags.count, None, "lengths of the text in the cache")

    suite = add_suite("cache", "the speed of the prefill and of a step, by text length", _cache)
    several(suite, "--prefix", flags.count, None, "lengths of the text in the cache")
    several(suite, "--against", str, [], "peers to time as well", choices=peers.LLAMA_CPP[:2])
    flags.add_flags(suite, DecodeOptions, ["mode", "draft_len", "layout"])
    suite.add_argument("--max-new-tokens", default=32, help="the maximum reply length, in tokens")

    suite = add_suite("ceiling", "random weights of many sizes at a forced acceptance", _ceiling)
    several(
        suite,
        "--size",
        str,
        None,
        "model shapes; by default all, or those up to 1.5B on a CPU",
        choices=ceiling.SHAPES,
    )
    several(suite, "--draft-len", flags.positive, None, "each K to time")
    suite.add_argument(
        "--acceptance", type=float, default=0.8, help="the probability that each draft is accepted"
    )

    suite = add_suite("train", "a training step of the joint recipe and of a drafter", _train)
    suite.add_argument(
        "--batch-size", type=flags.positive, help="by default 2 on a CPU, otherwise 8"
    )
    suite.add_argument(
        "--seq-len", type=flags.positive, help="by default 128 on a CPU, otherwise 1,024"
    )

    suite = add_suite("refill", "continuous batching against fixed batches", _refill)
    _add_prompt_flags(suite, [*SAMPLING, "mode"])
    suite.add_argument("--rows", type=flags.positive, default=8, help="rows in a batch")
    suite.add_argument("--rounds", type=flags.positive, default=3, help="runs of each variant")

    suite = add_suite("diffusion", "tokens per pass against AR loss, by entropy bound", _diffusion)
    _add_prompt_flags(suite, SAMPLING)
    several(suite, "--bounds", float, [0.1, 4, 10], "entropy bounds, in nats")

    suite = add_suite("peers", "against transformers and llama.cpp", _peers)
    _add_prompt_flags(suite, ["temperature"])
    several(
        suite, "--against", str, peers.PEERS, "the libraries to compare with", choices=peers.PEERS
    )
    suite.add_argument("--batch-size", type=flags.positive, default=1, help="prompts at a time")
    suite.add_argument(
        "--draft-model", default=peers.DRAFT_MODEL, help="the draft model for llama.cpp-draft"
    )

    suite = add_suite(
        "quantize", "the KL divergence of quantised weights or an int8 cache", _quantize
    )
    _add_prompt_flags(suite, [])
    several(suite, "--against", str, [], "quantised versions of the model, to measure as well")


def _add_prompt_flags(suite: argparse.ArgumentParser, options: list[str]) -> None:
    suite.add_argument("--prompts", default="builtin:prompts", help="a JSONL or text file")
    suite.add_argument("--limit", type=flags.positive, help="use only this many prompts")
    suite.add_argument(
        "--prompt-len", type=flags.positive, help="truncate each prompt to this many tokens"
    )
    suite.add_argument("--max-new-tokens", default=128, help="the maximum reply length, in tokens")
    suite.add_argument("--seed", default=0, help="prompt i gets seed + i")
    flags.add_flags(suite, DecodeOptions, options)
    suite.set_defaults(options=["max_new_tokens", "seed", *options])


def prompt_column(args: argparse.Namespace, name: str | None = None) -> list[Any]:
    rows = read_prompts(validated(Source, {"source": args.prompts, "column": name}))
    return [row.content for row in itertools.islice(rows, args.limit)]


def _categories(args: argparse.Namespace) -> list[str]:
    try:
        return prompt_column(args, "category")
    except UsageError:  # the prompts have no categories
        return []


def _predictions(args: argparse.Namespace) -> list[str | None]:
    """Each prompt's `prediction`, if its row has one."""
    source, by_place = validated(Source, {"source": args.prompts}), {}
    places = [prompt.where for prompt in itertools.islice(read_prompts(source), args.limit)]
    for where, row in read_rows(source):
        if isinstance(text := row.get("prediction"), str):
            by_place[where] = text
        if where == places[-1]:
            break
    return [by_place.get(where) for where in places]


def _requests(model: Model, args: argparse.Namespace, count: int = 0, **more: Any) -> list[Request]:
    """The prompts, repeated if there are fewer than `count`."""
    given = flags.decode_options(args, args.options) | more | {"reuse_cache": False}
    prompts = prompt_column(args)
    prompts = list(itertools.islice(itertools.cycle(prompts), max(count, len(prompts))))
    if args.prompt_len:
        whole = (encode(p, model.tokenizer, model.params.config, MAX_PROMPT_LEN) for p in prompts)
        prompts = [tokens[: args.prompt_len] for tokens in whole]
    requests = make_requests(model, prompts, validated(DecodeOptions, given))
    for at, text in zip(range(len(prompts)), itertools.cycle(_predictions(args))):
        if text:
            options = validated(DecodeOptions, given | {"prediction": text})
            requests[at] = make_request(model, prompts[at], options, requests[at].seed)
    return requests


def _prefixes(model: Model, args: argparse.Namespace, defaults: list[int]) -> list[int]:
    max_prefix = model.params.config.context_len - 2
    return args.prefix or [size for size in defaults if size < max_prefix] or [0]


def _decode(model: Model, args: argparse.Namespace) -> Results:
    runners: decode.Runners = {"AR": (model, {"mode": "ar"})}
    for layout, size in itertools.product(args.layout, args.draft_len):
        name = " ".join(filter(None, ["TiDAR", layout, size and f"K={size}"]))
        runners[name] = (model, {"mode": "tidar", "layout": layout, "draft_len": size})
        if any(_predictions(args)):
            runners[f"{name} without predictions"] = (
                model,
                runners[name][1] | {"prediction": None},
            )
    main_runners = list(runners)
    if args.against:
        other = load(args.against, **flags.given(args, ["dtype", "quantize", "kv_cache_dtype"]))
        if _vocabulary(other) != _vocabulary(model):
            raise UsageError("--against needs a model with the same tokenizer")
        runners |= {f"{args.against}: {name}": (other, runners[name][1]) for name in main_runners}

    grid = {name: getattr(args, name) for name in ("temperature", "guidance_scale", "batch_size")}
    races, diverged = [], []
    for values in itertools.product(*grid.values()):
        settings = dict(zip(grid, values, strict=True))
        varied = {name: value for name, value in settings.items() if len(grid[name]) > 1}
        size = settings.pop("batch_size")
        requests = _requests(model, args, size * (MIN_BATCHES if size > 1 else 1), **settings)
        requests = requests[: len(requests) - len(requests) % size]
        laps = decode.race(runners, requests, size)
        races.append((varied, laps))
        ours = {name: laps[name] for name in main_runners}
        diverged += [varied | row for row in decode.differences(model, requests, ours)]
    if args.show:
        first = {name: laps[0].completions[0] for name, laps in races[0][1].items()}
        print(side_by_side({f"{name}: {c.steps} steps": c.text for name, c in first.items()}), "\n")
    return decode.report(races, _categories(args), diverged)


def _vocabulary(model: Model) -> Any:
    return (
        model.tokenizer.backend.get_vocab() if model.tokenizer else model.params.config.vocab_size
    )


def _slots(model: Model, args: argparse.Namespace) -> Results:
    return slots.measure(model, args.tokens, _prefixes(model, args, [64, 1024]))


def _cache(model: Model, args: argparse.Namespace) -> Results:
    given = flags.given(args, ["mode", "draft_len", "layout", "max_new_tokens"])
    prefixes = _prefixes(model, args, [0, 100, 400, 800, 1600])
    sources = peers.Sources(args.model, args.quantize, peers.DRAFT_MODEL)
    return cache.measure(model, prefixes, validated(DecodeOptions, given), args.against, sources)


def _ceiling(_: None, args: argparse.Namespace) -> Results:
    sizes = args.size or list(ceiling.SHAPES)[: 3 if device.current().is_host else None]
    draft_lens = args.draft_len or ([2, 4, 8] if device.current().is_host else [4, 8, 16])
    if (
        not 0 <= args.acceptance <= 1
        or not 2 <= min(draft_lens) <= max(draft_lens) <= MAX_DRAFT_LEN
    ):
        raise UsageError(
            f"--acceptance must be from 0 to 1, and --draft-len from 2 to {MAX_DRAFT_LEN}"
        )
    check_quantization(args.quantize)
    dtype = runtime.compute_dtype(args.dtype)
    return ceiling.measure(sizes, draft_lens, args.acceptance, dtype, args.quantize)


def _train(_: None, args: argparse.Namespace) -> Results:
    from tidar_jax.bench import train  # this imports the training libraries

    if args.quantize:
        raise UsageError("--quantize is for decoding: training takes full-precision weights")
    batch_size, seq_len = (2, 128) if device.current().is_host else (8, 1024)
    return train.measure(
        args.model, args.batch_size or batch_size, args.seq_len or seq_len, args.dtype
    )


def _refill(model: Model, args: argparse.Namespace) -> Results:
    return refill.measure(model, _requests(model, args, 6 * args.rows), args.rows, args.rounds)


def _diffusion(model: Model, args: argparse.Namespace) -> Results:
    from tidar_jax.bench import diffusion  # this imports the training libraries

    return diffusion.measure(model, _requests(model, args), args.bounds)


def _peers(model: Model, args: argparse.Namespace) -> Results:
    sources = peers.Sources(args.model, args.quantize, args.draft_model)
    return peers.measure(
        model, sources, _requests(model, args), args.against, _categories(args), args.batch_size
    )


def _quantize(model: Model, args: argparse.Namespace) -> Results:
    texts = [request.prompt for request in _requests(model, args)]
    if model.params.module.int8_cache:
        if args.against:
            raise UsageError("give either --against or --kv-cache-dtype")
        return quantization.measure_cache(model, texts)
    if args.quantize or model.params.quantized:
        raise UsageError(
            "this suite needs the original model; give its quantised versions with --against"
        )
    loader = functools.partial(functools.partial, load, dtype=args.dtype)
    variants = {to: loader(args.model, quantize=to) for to in get_args(Quantization)}
    variants |= {source: loader(source) for source in args.against}
    return quantization.measure(model, variants, texts)
