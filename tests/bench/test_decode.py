import jax
import numpy as np
import pytest

from tidar_jax import Completion
from tidar_jax.bench import decode
from tidar_jax.bench.laps import Lap, run_lap, summarise
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import make_requests
from tidar_jax.engine.timing import take_turns
from tidar_jax.text.repetition import repetition


def lap(token_ids, steps, seconds):
    return Lap([Completion("", token_ids, "length", steps)], 9.0, seconds)


def test_the_figures_exclude_the_prefill_and_the_first_token():
    ar = [lap([1, 2, 3, 4, 5], 4, 1.0), lap([1, 2, 3], 2, 0.5)]
    tidar = [lap([1, 2, 3, 4, 5], 2, 0.5), lap([1, 2, 9], 1, 0.5)]
    first, second = summarise({"AR": ar, "TiDAR": tidar})
    assert (first["tokens_per_step"], first["tokens/s"], first["identical"]) == (1, 4, "2/2")
    assert (second["tokens_per_step"], second["speed-up"], second["identical"]) == (2, 1.5, "1/2")
    assert second["its_quartiles"] == [1.25, 1.5, 1.75]


def test_repetition():
    assert repetition(range(20)) == repetition([1]) == 0
    assert repetition([1, 2] * 10) == pytest.approx(15 / 17)


def test_a_lap_that_compiled_is_run_again():
    double, calls = jax.jit(lambda x: 2 * x), []

    def runner(item):
        calls.append(double(item))
        return len(calls)

    assert take_turns({"only": runner}, [np.arange(3)] * 2) == {"only": [2, 3]}


def test_a_reply_that_differs_is_shown_with_the_gap_between_the_two_tokens(joint_model):
    requests = make_requests(joint_model, "One day", DecodeOptions(max_new_tokens=5, logprobs=2))
    ar = run_lap(joint_model, {"mode": "ar"}, requests)
    [reply] = ar.completions
    (_, best), (other, second) = reply.logprobs[2].top
    laps = {"AR": [ar], "same": [ar], "other": [lap([*reply.token_ids[:2], other], 2, 1.0)]}
    expected = {"mode": "other", "prompt": 1, "token": 3, "gap": f"{best - second:.1e}"}
    assert decode.differences(joint_model, requests, laps) == [expected]


def test_the_gap_of_a_sampled_reply_counts_its_noise(joint_model):
    options = DecodeOptions(max_new_tokens=12, logprobs=1, temperature=2.5, top_k=10, seed=0)
    requests = make_requests(joint_model, "One day", options)
    ar = run_lap(joint_model, {"mode": "ar"}, requests)
    [reply] = ar.completions
    at = next(i for i, entry in enumerate(reply.logprobs) if entry.logprob < entry.top[0][1])
    likeliest = lap([*reply.token_ids[:at], reply.logprobs[at].top[0][0]], at, 1.0)
    [row] = decode.differences(joint_model, requests, {"AR": [ar], "other": [likeliest]})
    assert row["token"] == at + 1 and 0 < float(row["gap"]) < np.inf
