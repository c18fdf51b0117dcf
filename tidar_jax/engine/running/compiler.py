"""Keeps track of the programs that are compiled, and compiles more on another thread."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from tidar_jax.decoding.state import DecodeState
from tidar_jax.engine.running.programs import COMPILER_OPTIONS, FlatParams
from tidar_jax.model.params import Params

_THREAD = ThreadPoolExecutor(1, "tidar-compile")
WARM_UP_THREADS = 2
"""The programs that a warm-up compiles at once. Each takes a few hundred megabytes meanwhile."""


class Program(NamedTuple):
    """One compilation of a function of `programs`."""

    function: Any
    static_arguments: tuple[Hashable, ...]
    sizes: Hashable
    """Whatever else decides the shapes of its inputs."""


class Call(NamedTuple):
    program: Program
    inputs: tuple[Any, ...]
    """The arguments between the state and the static ones."""


class Compiler:
    """Serves the states of one shape, so it lasts as long as the pool keeps its size."""

    def __init__(self, params: Params) -> None:
        # The arrays decide where a program runs. Without the static device, replicas share a trace.
        self.params = FlatParams.of(params.replace(device=None))
        self.launched: set[Program] = set()
        """The programs that have run. The time of a first run says nothing about later ones."""
        self._executables: dict[Program, Callable[..., Any]] = {}
        """Those that were compiled ahead of their first run."""

    def is_compiled(self, program: Program) -> bool:
        return program in self.launched or program in self._executables

    def run(self, call: Call, state: DecodeState) -> Any:
        """Launches a program. If it is not compiled yet, this waits while JAX compiles it."""
        program, inputs = call
        if executable := self._executables.get(program):
            results = executable(self.params, jax.tree.leaves(state), *inputs)
        else:
            results = program.function(self.params, state, *inputs, *program.static_arguments)
        self.launched.add(program)
        return results

    def compile_in_background(
        self, calls: Iterable[Call], state: DecodeState, thread: Executor = _THREAD
    ) -> Future:
        """The other thread gets only the state's shapes, because the next step consumes it."""
        return thread.submit(self._compile, list(calls), *_shapes_of(state))

    def compile_all(self, calls: Iterable[Call], state: DecodeState) -> Iterator[None]:
        """Yields twice for each program. Tracing holds Python's lock, but XLA does not as it
        compiles or reads its cache, so other threads do that while this one traces the next."""
        shapes, structure = _shapes_of(state)
        threads = ThreadPoolExecutor(WARM_UP_THREADS, "tidar-warm-up")
        compilations: dict[Program, Future] = {}
        try:
            for call in calls:
                if not (self.is_compiled(call.program) or call.program in compilations):
                    lowered = self._lower(call, shapes, structure)
                    compilations[call.program] = threads.submit(lowered.compile)
                    yield None
            for program, compilation in compilations.items():
                self._executables[program] = compilation.result()
                yield None
        finally:
            threads.shutdown(cancel_futures=True)

    def _compile(self, calls: list[Call], shapes: list[Any], structure: Any) -> None:
        for call in calls:
            if not self.is_compiled(call.program):
                self._executables[call.program] = self._lower(call, shapes, structure).compile()

    def _lower(self, call: Call, shapes: list[Any], structure: Any) -> Any:
        function, static_arguments, _ = call.program
        jitted = _on_state_arrays(function, static_arguments, structure)
        return jitted.lower(self.params, shapes, *call.inputs)


def _shapes_of(state: DecodeState) -> tuple[list[Any], Any]:
    arrays, structure = jax.tree.flatten(state)
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if x.committed else None)
        for x in arrays
    ]
    return shapes, structure


@functools.lru_cache(maxsize=128)  # so that replicas share a trace
def _on_state_arrays(function: Any, static_arguments: tuple[Hashable, ...], structure: Any) -> Any:
    """`lower` rebuilds its arguments' pytrees around placeholders, which a `DecodeState` rejects
    when its types are checked. So the program takes the state's arrays as a list."""

    def on_arrays(params: Any, arrays: Any, *inputs: Any) -> Any:
        state = jax.tree.unflatten(structure, arrays)
        without_jit = function.__wrapped__  # only the outermost jit takes compiler options
        return without_jit(params, state, *inputs, *static_arguments)

    on_arrays.__name__ = function.__name__
    return jax.jit(on_arrays, donate_argnums=1, compiler_options=COMPILER_OPTIONS)
