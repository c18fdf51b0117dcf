"""Starts and stops the server. The engine runs on the calling thread, and HTTP on another."""

import logging
import socket
import threading
from collections.abc import Callable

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
from tidar_jax.serving.openai_requests import Defaults
from tidar_jax.serving.routes import make_app
from tidar_jax.serving.server_options import ServerOptions
from tidar_jax.serving.worker import Worker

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


def make_engine(model: Model, max_context: int | None, sizes: EngineOptions) -> Engine:
    """Creates an engine with a fixed-size KV cache, since growing the cache would recompile."""
    context = model.params.config.context_len
    if max_context and max_context > context:
        raise UsageError(f"--max-context {max_context} exceeds the model's context of {context}")
    rows = sizes.max_rows or device.current().served_rows
    model, tokens = model.with_config(context_len=max_context or context), sizes.cache_tokens
    if not tokens:  # by default, fit the longest request with guidance, which takes two rows
        step = EngineSizes(
            model.params, EngineOptions(max_rows=rows, token_budget=sizes.token_budget)
        )
        pages = step.default_pages(model.params)
        longest = model.params.cache_spec.longest_text(pages, 2, step.budget)
        if not max_context and (affordable := max(longest // 2, MIN_CONTEXT)) < context:
            log.warning(
                "Memory limits the context to %d tokens; --max-context overrides that", affordable
            )
            model = model.with_config(context_len=affordable)
        longest = 2 * (model.params.config.context_len + HEADROOM)
        needed = model.params.cache_spec.pages_needed(longest, 2, step.budget)
        tokens = max(pages, needed) * PAGE_SIZE
    return Engine(model, max_rows=rows, cache_tokens=tokens, token_budget=sizes.token_budget)


def serve(
    model: Model,
    name: str,
    defaults: Defaults,
    options: ServerOptions,
    sizes: EngineOptions,
    listener: socket.socket,
    stopping: Callable[[], bool],
) -> None:
    """Serves until `stopping`, and then lets the replies that are under way finish."""
    if model.tokenizer is None:
        raise UsageError("--http needs a model with a tokenizer")
    worker = Worker(make_engine(model, options.max_context, sizes))
    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        make_app(worker, name, defaults, options, host),
        log_level="warning",
        timeout_graceful_shutdown=DRAIN_SECONDS,
        proxy_headers=False,  # otherwise X-Forwarded-For lets a client fake its address
    )
    http = uvicorn.Server(config)
    thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
    thread.start()
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("Listening on %s; requests wait for the warm-up", address)
    try:
        programs = progress(worker.engine.warm_up(**defaults.options), "Warming up", None)
        if not any(stopping() for _ in programs):
            worker.ready = True
            log.info("Ready on %s, with %s on %s", address, name, model.compute_path)
        while thread.is_alive():
            http.should_exit = stopping()
            worker.turn()
    finally:
        http.should_exit = True
