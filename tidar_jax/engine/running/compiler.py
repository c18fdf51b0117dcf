"""Keeps track of the programs that are compiled, and compiles more on another thread."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from tidar_jax.decoding.state import DecodeState
from tidar_jax.engine.running.programs import COMPILER_OPTIONS, FlatParams
from tidar_jax.model.params import Params

_THREAD = ThreadPoolExecutor(1, "tidar-compile")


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
        """Those that the other thread has compiled."""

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

    def compile_in_background(self, calls: Iterable[Call], state: DecodeState) -> Future:
        """The other thread gets only the state's shapes, because the next step consumes it."""
        arrays, structure = jax.tree.flatten(state)
        shapes = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if x.committed else None)
            for x in arrays
        ]
        return _THREAD.submit(self._compile, list(calls), shapes, structure)

    def _compile(self, calls: list[Call], shapes: list[Any], structure: Any) -> None:
        for program, inputs in calls:
            if not self.is_compiled(program):
                function = jax.jit(
                    _on_state_arrays(program, structure),
                    donate_argnums=1,
                    compiler_options=COMPILER_OPTIONS,
                )
                self._executables[program] = function.lower(self.params, shapes, *inputs).compile()


def _on_state_arrays(program: Program, structure: Any) -> Callable[..., Any]:
    """`lower` rebuilds its arguments' pytrees around placeholders, which a `DecodeState` rejects
    when its types are checked. So the program takes the state's arrays as a list."""

    def function(params: Any, arrays: Any, *inputs: Any) -> Any:
        state = jax.tree.unflatten(structure, arrays)
        without_jit = program.function.__wrapped__  # only the outermost jit takes compiler options
        return without_jit(params, state, *inputs, *program.static_arguments)

    return function
