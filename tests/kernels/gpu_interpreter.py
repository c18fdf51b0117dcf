"""Runs Mosaic GPU kernels on the CPU, in JAX's interpreter, and fails on any race."""

import contextlib
import threading
import types

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

JAX_VERSION = tuple(int(part) for part in jax.__version__.split(".")[:2])
needs_interpreter = pytest.mark.skipif(
    JAX_VERSION < (0, 11), reason="before jax 0.11, Mosaic GPU's interpreter cannot run the kernels"
)
_races = []
"""For each launch, whether it had a race. Compiled programs outlive a test, and report here."""
_registers = threading.local()


@contextlib.contextmanager
def interpreting():
    """Within this, every thread's Mosaic GPU kernels are interpreted, so a whole model can run."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    clean_up = gpu_callbacks._clean_up_shared_memory
    _races.clear()

    def note_races(token):  # each launch starts a new record
        _races.append(gpu_callbacks.get_races().races_found)
        return clean_up(token)

    with pytest.MonkeyPatch.context() as patch:
        numpy = types.SimpleNamespace(**{**vars(np), "matmul": _product_in_order})
        patch.setattr(gpu_callbacks, "np", numpy)
        patch.setattr(gpu_callbacks, "_clean_up_shared_memory", note_races)
        if JAX_VERSION < (0, 12):
            patch.setattr(gpu_callbacks, "wgmma", _taking_registers(gpu_callbacks.wgmma))
        # An error raised in a kernel would also fail the programs that run after it.
        options = {"on_race": "warn"} if JAX_VERSION >= (0, 12) else {}
        plgpu.set_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True, **options))
        try:
            yield
            jax.effects_barrier()
        finally:
            plgpu.set_gpu_interpret_mode(None)
            gpu_callbacks.reset_gpu_interpret_mode_state()
    assert _races, "no kernel ran"
    assert not any(_races), "the interpreter found a race"


def _product_in_order(left, right, dtype):
    """Stands for the tensor cores. BLAS would sum in an order that depends on shape and place."""
    left = vars(_registers).pop("left", left)
    left, right = (np.ascontiguousarray(array, dtype) for array in (left.T, right))
    total = np.zeros((left.shape[1], right.shape[1]), dtype)
    for column, row in zip(left, right, strict=True):
        total += column[:, None] * row
    return total


def _taking_registers(wgmma):
    """Before jax 0.12, the interpreter takes a left operand in registers for an address. So it is
    given the right operand's address twice, and `_product_in_order` gets the real operand."""

    def multiply(*, a_allocation_key_as_array, **arguments):
        left = np.asarray(a_allocation_key_as_array)
        if left.ndim == 2:
            _registers.left, left = left, arguments["b_allocation_key_as_array"]
            arguments["a_transforms"] = arguments["b_transforms"]
        return wgmma(a_allocation_key_as_array=left, **arguments)

    return multiply
