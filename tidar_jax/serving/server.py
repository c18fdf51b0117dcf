"""Starts and stops the server. HTTP runs on one thread, and each replica's engine on another."""

import logging
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from tidar_jax import collection
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import EngineOptions
from tidar_jax.engine.prompt_cache.folder import PromptFolder
from tidar_jax.errors import UsageError
from tidar_jax.progress import progress
from tidar_jax.serving import drafter_updates
from tidar_jax.serving.apis.call import Defaults
from tidar_jax.serving.engines import make_engines
from tidar_jax.serving.recording import Recorder
from tidar_jax.serving.replicas import Replicas
from tidar_jax.serving.routes import make_app
from tidar_jax.serving.server_options import ServerOptions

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
    models: Sequence[Model],
    name: str,
    defaults: Defaults,
    options: ServerOptions,
    sizes: EngineOptions,
    prompt_folder: PromptFolder | None,
    listener: socket.socket,
    stopping: Callable[[], bool],
) -> None:
    """Serves until `stopping`, and then lets the replies that are under way finish.

    `models` holds the same model once for each replica.
    """
    if models[0].tokenizer is None:
        raise UsageError("--http needs a model with a tokenizer")
    replicas = Replicas(make_engines(models, options.max_context, sizes, prompt_folder))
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

    burst_thread = ThreadPoolExecutor(1, "tidar-compile-bursts")
    try:
        with collection.paused():
            programs = replicas.warm_up(burst_thread=burst_thread, **defaults.options)
            is_warm = not any(stopping() for _ in progress(programs, "Warming up", None))
        if is_warm:
            replicas.ready = True
            served = f"{len(models)} replicas of {name}" if len(models) > 1 else name
            log.info("Ready on %s, with %s on %s", address, served, models[0].compute_path)
        updates = drafter_updates.watching(replicas, defaults.options, stopping)
        with collection.ignoring_existing(), updates:
            replicas.run(keep_running)
    finally:
        http.should_exit = True
        burst_thread.shutdown(wait=False, cancel_futures=True)
        if recorder:
            recorder.close()
