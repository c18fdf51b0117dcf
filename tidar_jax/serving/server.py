"""Starts and stops the server. The engine runs on the calling thread, and HTTP on another."""

import logging
import socket
import threading
from collections.abc import Callable
from typing import Any

import uvicorn

from tidar_jax.engine import runtime, shapes
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.requests import check_options
from tidar_jax.engine.warming import warming
from tidar_jax.errors import UsageError
from tidar_jax.serving.routes import make_app
from tidar_jax.serving.server_options import ROWS_ACCELERATOR, ROWS_CPU, ServerOptions
from tidar_jax.serving.worker import Worker

log = logging.getLogger(__name__)
DRAIN_SECONDS = 30


def listen(options: ServerOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {options.host} port {options.port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small packet
    return listener


def serve(
    model: Model,
    name: str,
    defaults: dict[str, Any],
    options: ServerOptions,
    listener: socket.socket,
    stopping: Callable[[], bool],
) -> None:
    """Serves until `stopping`, and then lets the replies that are under way finish."""
    if model.tokenizer is None:
        raise UsageError("--http needs a model with a tokenizer")
    context = model.params.config.context_len
    if options.max_context and options.max_context > context:
        raise UsageError(f"--max-context {options.max_context} is past the model's {context}")
    # The warm-up makes a cache of every size, and a guided request is two rows.
    affordable = max(shapes.slots_in_budget(model.params) // 2, shapes.MIN_CAPACITY)
    if not options.max_context and affordable < context:
        log.warning("Memory holds a context of %d tokens; --max-context sets another", affordable)
    model = model.with_config(context_len=options.max_context or min(affordable, context))
    check_options(model, decoding := DecodeOptions(**defaults))

    worker = Worker(model, options.max_rows or (ROWS_CPU if runtime.on_cpu() else ROWS_ACCELERATOR))
    app = make_app(worker, name, defaults, options)
    http = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS)
    )
    thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
    thread.start()
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("Listening on %s; requests wait for the warm-up", address)
    try:
        if not any(stopping() for _ in warming(worker.scheduler, decoding)):
            worker.ready = True
            log.info("Ready on %s, with %s on %s", address, name, model.compute_path)
        while thread.is_alive():
            http.should_exit = stopping()
            worker.turn()
    finally:
        http.should_exit = True
