import jax.numpy as jnp
import numpy as np

from tests.support import TINY
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache, LayerCache


def drawn(picture):
    return np.array(
        [[cell == "x" for cell in line.split()] for line in picture.strip().split("\n")]
    )


def test_training_blocks_see_their_document_before_them_and_no_other_block():
    clean = layouts.packed(jnp.array([[1, 1, 1, 2, 2]]))
    layout = layouts.add_blocks(clean, jnp.array([[0, 2, 3]]), block_len=2)
    expected = """
        x . . . .  . . . . . .
        x x . . .  . . . . . .
        x x x . .  . . . . . .
        . . . x .  . . . . . .
        . . . x x  . . . . . .
        x . . . .  x x . . . .
        x . . . .  x x . . . .
        x x x . .  . . x x . .
        x x x . .  . . x x . .
        . . . x .  . . . . x x
        . . . x .  . . . . x x
    """
    np.testing.assert_array_equal(layout.sees[0], drawn(expected))
    np.testing.assert_array_equal(layout.spans.dense(range(11), np.arange(11)), layout.sees)
    assert layout.position[0].tolist() == [0, 1, 2, 0, 1, 1, 2, 3, 4, 1, 2]
    assert layout.cacheable[0].tolist() == [True] * 5 + [False] * 6


def test_a_decode_step_starts_at_each_rows_own_length():
    cache = Cache.empty(TINY, 2, 10, jnp.float32).replace(length=jnp.array([1, 3]))
    layout = layouts.quadratic(cache.length, draft_len=2, block_len=2)
    short = """
        x  x . . . . .  . . .
        x  x x . . . .  . . .
        x  x . x x . .  . . .
        x  x . x x . .  . . .
        x  x x . . x x  . . .
        x  x x . . x x  . . .
    """
    long = """
        x x x  x . . . . .  .
        x x x  x x . . . .  .
        x x x  x . x x . .  .
        x x x  x . x x . .  .
        x x x  x x . . x x  .
        x x x  x x . . x x  .
    """
    np.testing.assert_array_equal(cache.visible(layout), [drawn(short), drawn(long)])
    assert layout.position.tolist() == [[1, 2, 2, 3, 3, 4], [3, 4, 4, 5, 5, 6]]
    assert cache.commit(layout, jnp.array([1, 6])).length.tolist() == [2, 5]  # masks never stay


def test_a_write_past_the_end_leaves_earlier_slots_alone():
    old, new = jnp.zeros((1, 4, 1, 1)), jnp.ones((1, 3, 1, 1))
    written = LayerCache(old, old).write(LayerCache(new, new), jnp.array([3]))
    assert written.keys.ravel().tolist() == [0, 0, 0, 1]
