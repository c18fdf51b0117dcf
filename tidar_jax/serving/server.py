"""Starts and stops the server. HTTP runs on one thread, and each replica's engine on another."""

import logging
import socket
import threading
from collections.abc import Callable, Sequence

import uvicorn

from tidar_jax import device
from tidar_jax.engine.engine import Engine
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import EngineOptions
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.errors import UsageError
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.config import MAX_DRAFT_LEN
from tidar_jax.progress import progress
from tidar_jax.serving import drafter_updates
from tidar_jax.serving.apis.call import Defaults
from tidar_jax.serving.recording import Recorder
from tidar_jax.serving.replicas import Replicas
from tidar_jax.serving.routes import make_app
from tidar_jax.serving.server_options import ServerOptions

log = logging.getLogger(__name__)
DRAIN_SECONDS = 30
MIN_CONTEXT, HEADROOM = 512, MAX_DRAFT_LEN + PAGE_SIZE


def listen(options: ServerOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {options.host} port {options.port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small packet
    return listener


def make_engines(
    models: Sequence[Model], max_context: int | None, sizes: EngineOptions
) -> list[Engine]:
    """Creates engines of one size. Their KV caches are fixed, since growing one would recompile."""
    model = models[0]
    context = model.params.config.context_len
    if max_context and max_context > context:
        raise UsageError(f"--max-context {max_context} exceeds the model's context of {context}")
    rows = sizes.max_rows or device.current().served_rows
    model, tokens = model.with_config(context_len=max_context or context), sizes.cache_tokens
    if not tokens:  # by default, fit the longest request with guidance, which takes two rows
        step = EngineSizes(
            model.params, EngineOptions(max_rows=rows, token_budget=sizes.token_budget)
        )
        pages = min(step.default_pages(replica.params) for replica in models)
        longest = model.params.cache_spec.longest_text(pages, 2, step.budget)
        if not max_context and (affordable := max(longest // 2, MIN_CONTEXT)) < context:
            log.warning(
                "Memory limits the context to %d tokens; --max-context overrides that", affordable
            )
            model = model.with_config(context_len=affordable)
        longest = 2 * (model.params.config.context_len + HEADROOM)
        needed = model.params.cache_spec.pages_needed(longest, 2, step.budget)
        tokens = max(pages, needed) * PAGE_SIZE
    return [
        Engine(
            replica.with_config(context_len=model.params.config.context_len),
            max_rows=rows,
            cache_tokens=tokens,
            token_budget=sizes.token_budget,
        )
        for replica in models
    ]


def serve(
    models: Sequence[Model],
    name: str,
    defaults: Defaults,
    options: ServerOptions,
    sizes: EngineOptions,
    listener: socket.socket,
    stopping: Callable[[], bool],
) -> None:
    """Serves until `stopping`, and then lets the replies that are under way finish.

    `models` holds the same model once for each replica.
    """
    if models[0].tokenizer is None:
        raise UsageError("--http needs a model with a tokenizer")
    replicas = Replicas(make_engines(models, options.max_context, sizes))
    host, port = listener.getsockname()[:2]
    recorder = None
    if options.record_path:
        recorder = Recorder(options.record_path, replicas.metrics)
        log.info("Recording every prompt and reply to %s", options.record_path)
    config = uvicorn.Config(
        make_app(replicas, name, defaults, options, host, recorder),
        log_level="warning",
        timeout_graceful_shutdown=DRAIN_SECONDS,
        proxy_headers=False,  # otherwise X-Forwarded-For lets a client fake its address
    )
    http = uvicorn.Server(config)
    thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
    thread.start()
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("Listening on %s; requests wait for the warm-up", address)

    def keep_running() -> bool:
        http.should_exit = stopping()
        return thread.is_alive()

    try:
        programs = progress(replicas.warm_up(**defaults.options), "Warming up", None)
        if not any(stopping() for _ in programs):
            replicas.ready = True
            served = f"{len(models)} replicas of {name}" if len(models) > 1 else name
            log.info("Ready on %s, with %s on %s", address, served, models[0].compute_path)
        with drafter_updates.watching(replicas, defaults.options, stopping):
            replicas.run(keep_running)
    finally:
        http.should_exit = True
        if recorder:
            recorder.close()
