"""Load-tests a running server with an OpenAI-compatible API, whether ours or another."""

import contextlib
import json
import secrets
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from tidar_jax.bench.results import Chart, Results
from tidar_jax.errors import UsageError, first_line
from tidar_jax.progress import progress

TIMEOUT_SECONDS = 600
NOTE = (
    "Each client sends its next request when its last has ended. Pairs are the median and the 99th "
    "percentile. Throughput counts the replies' tokens over the whole time, prefill included."
)


class Server(NamedTuple):
    url: str
    api_key: str | None

    def open(self, route: str, body: dict[str, Any] | None = None) -> Any:
        headers = {"Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url.rstrip('/')}/{route}", data, headers)
        if self.api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        try:
            return urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            detail = error.read(300).decode(errors="replace")
            raise UsageError(f"{request.full_url} answered {error.code}: {detail}") from None
        except OSError as error:
            raise UsageError(f"cannot reach {self.url}: {first_line(error)}") from None

    def first_model(self) -> dict[str, Any]:
        with self.open("models") as response:
            try:
                card = json.load(response)["data"][0]
                return {"id": card["id"], "owned_by": card.get("owned_by")}
            except (ValueError, LookupError, TypeError):
                raise UsageError(
                    f"{self.url} does not list its models as OpenAI's API does"
                ) from None

    def is_ours(self) -> bool:
        with contextlib.suppress(UsageError):
            return self.first_model()["owned_by"] == "tidar-jax"
        return False

    def plain_sampling(self) -> dict[str, Any]:
        """Fields that turn off the model's own sampling settings. Other servers may refuse them."""
        plain = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
        return plain if self.is_ours() else {}


class TimedRequest(NamedTuple):
    times: list[float]
    """The seconds from sending the request to each event that carried part of the reply."""
    tokens: int
    cached_tokens: int


def measure(
    server: Server, prompts: list[Any], clients: list[int], options: dict[str, Any]
) -> Results:
    """Each client count gets an equal, separate share of the prompts, so that none repeats."""
    table, share = [], len(prompts) // len(clients)
    salts = _salts(prompts) if server.is_ours() else [{}] * len(prompts)
    for index, count in enumerate(clients):
        start, pool = time.perf_counter(), ThreadPoolExecutor(count)
        try:
            results = pool.map(
                lambda at: _time_request(server, prompts[at], options | salts[at]),
                range(index * share, (index + 1) * share),
            )
            done = list(progress(results, f"{count} clients", share))
        finally:
            pool.shutdown(cancel_futures=True)
        seconds = time.perf_counter() - start
        token_ms = [1e3 * (v.times[-1] - v.times[0]) / (v.tokens - 1) for v in done if v.tokens > 1]
        table.append(
            {
                "clients": count,
                "requests": share,
                "tokens/s": sum(result.tokens for result in done) / seconds,
                "first_token_s": _percentiles([result.times[0] for result in done]),
                "ms_per_token": _percentiles(token_ms),
                "longest_pause_s": max(float(np.diff(v.times).max(initial=0)) for v in done),
                "cached_tokens": sum(result.cached_tokens for result in done),
            }
        )
    return Results({"results": table}, [Chart("clients", "tokens/s")], NOTE)


def _salts(prompts: list[Any]) -> list[dict[str, str]]:
    """Each run, and each repetition of a prompt, is another caller. Our server would otherwise
    draft a reply from its earlier reply to the same prompt."""
    run, seen, salts = secrets.token_hex(8), Counter[str](), []
    for prompt in map(json.dumps, prompts):
        seen[prompt] += 1
        salts.append({"cache_salt": f"{run}-{seen[prompt]}"})
    return salts


def _time_request(server: Server, prompt: Any, options: dict[str, Any]) -> TimedRequest:
    chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
    body = {"messages" if chat else "prompt": prompt, "stream": True, **options}
    body["stream_options"] = {"include_usage": True}
    times, usage, start = [], None, time.perf_counter()
    with server.open("chat/completions" if chat else "completions", body) as response:
        for line in response:
            if line.startswith(b"data:") and b"{" in line:
                if "error" in (event := json.loads(line.removeprefix(b"data:"))):
                    raise UsageError(f"the server failed: {event['error']}")
                if any(map(_has_content, event.get("choices", ()))):
                    times.append(time.perf_counter() - start)
                usage = event.get("usage") or usage
    if not (times and usage):
        raise UsageError("a stream ended without its reply or its count of tokens")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return TimedRequest(times, usage["completion_tokens"], cached)


def _has_content(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta", {})
    parts = (delta.get(key) for key in ("content", "reasoning_content", "reasoning"))
    return bool(choice.get("text") or any(parts) or choice.get("finish_reason"))


def _percentiles(values: list[float]) -> list[float] | None:
    return np.percentile(values, [50, 99]).tolist() if values else None
