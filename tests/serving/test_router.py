from collections import Counter

import numpy as np
import pytest

from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.request import Request
from tidar_jax.serving.router import Router


def request(*parts, client="", **options):
    """Each part is a token and how often it repeats."""
    prompt = np.concatenate([np.full(count, token, np.int32) for token, count in parts])
    return Request(prompt, DecodeOptions(**options), seed=0, client=client)


def answered(router, asked, reply=()):
    replica = router.assign(asked)
    router.release(asked, reply)
    return replica


@pytest.fixture
def router():
    return Router(2, max_rows=8, pool_pages=1000)


def test_new_prompts_take_turns_and_then_follow_the_load(router):
    assert [answered(router, request((token, 40))) for token in range(4)] == [0, 1, 0, 1]
    assert router.assign(request((4, 40))) == 0
    assert [answered(router, request((token, 40))) for token in (5, 6)] == [1, 1]


def test_conversations_with_one_system_prompt_spread_and_each_stays(router):
    texts = [[(1, 40), (10 + number, 30)] for number in range(8)]
    homes = [answered(router, request(*text)) for text in texts]
    assert min(Counter(homes)[replica] for replica in (0, 1)) >= 3
    for turn in range(4):
        texts = [[*text, (30 + turn, 30)] for text in texts]
        assert [answered(router, request(*text)) for text in reversed(texts)] == homes[::-1]


def test_a_reply_counts_as_part_of_the_prefix(router):
    assert answered(router, request((1, 3)), reply=[2] * 20) == 0
    assert answered(router, request((1, 3), (2, 20), (3, 4))) == 0


def test_a_long_common_prefix_moves_only_under_load(router):
    assert {answered(router, request((1, 1024), (2 + n, 40))) for n in range(6)} == {0}
    at_once = [router.assign(request((1, 1024), (10 + n, 40))) for n in range(8)]
    assert at_once == [0] * 4 + [1] * 4


@pytest.mark.parametrize(("running", "replica"), [(7, 0), (8, 1)])
def test_a_conversation_leaves_only_a_replica_that_is_full(router, running, replica):
    texts = [(token, 40) for token in range(2 * running + 1)]
    first, *others = [text for text in texts if answered(router, request(text)) == 0]
    assert {router.assign(request(text, (99, 40))) for text in others} == {0}
    assert router.assign(request(first, (99, 40))) == replica


@pytest.mark.parametrize(
    ("other", "replica"),
    [({}, 0), ({"client": "b"}, 1), ({"cache_salt": "s"}, 1), ({"reuse_cache": False}, 1)],
)
def test_only_a_prefix_that_the_engine_would_share_attracts_a_request(router, other, replica):
    assert answered(router, request((1, 40))) == 0
    assert answered(router, request((1, 40), (2, 40), **other)) == replica


@pytest.mark.parametrize(("pool_pages", "replica"), [(4, 0), (2, 1)])
def test_it_forgets_what_the_pool_must_have_evicted(pool_pages, replica):
    router = Router(2, max_rows=8, pool_pages=pool_pages)
    assert [answered(router, request((token, 40))) for token in range(3)] == [0, 1, 0]
    assert answered(router, request((0, 40), (9, 40))) == replica
