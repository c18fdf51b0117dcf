import jax
import numpy as np
import pytest

from tidar_jax import Completion
from tidar_jax.bench.decode import Lap, summarise
from tidar_jax.bench.timing import take_turns
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.requests import Request
from tidar_jax.text.repetition import repetition


def test_figures_leave_out_the_prefill_and_its_token():
    def lap(token_ids, steps, seconds):
        return Lap(Completion("", token_ids, "length", steps), 9.0, seconds)

    ar = [lap([1, 2, 3, 4, 5], 4, 1.0), lap([1, 2, 3], 2, 0.5)]
    tidar = [lap([1, 2, 3, 4, 5], 2, 0.5), lap([1, 2, 9], 1, 0.5)]
    first, second = summarise({"AR": ar, "TiDAR": tidar})
    assert (first["tokens_per_step"], first["tokens/s"], first["identical"]) == (1, 4, "2/2")
    assert (second["tokens_per_step"], second["speed-up"], second["identical"]) == (2, 1.5, "1/2")


def test_repetition():
    assert repetition(range(20)) == repetition([1]) == 0
    assert repetition([1, 2] * 10) == pytest.approx(15 / 17)


def test_a_lap_that_compiled_is_run_again():
    double, calls = jax.jit(lambda x: 2 * x), []

    def runner(request):
        calls.append(double(request.prompt))
        return Lap(Completion("", [], "length", len(calls)), 0.0, 0.0)

    request = Request(np.arange(3), DecodeOptions(), seed=0)
    laps = take_turns({"only": runner}, [request, request])["only"]
    assert [lap.completion.steps for lap in laps] == [2, 3]
