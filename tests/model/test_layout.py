import jax.numpy as jnp
import numpy as np

from tidar_jax.model import layout as layouts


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
    np.testing.assert_array_equal(layout.attention_mask[0], drawn(expected))
    np.testing.assert_array_equal(
        layout.spans.dense(range(11), np.arange(11)), layout.attention_mask
    )
    assert layout.position[0].tolist() == [0, 1, 2, 0, 1, 1, 2, 3, 4, 1, 2]
    assert layout.cacheable[0].tolist() == [True] * 5 + [False] * 6


def test_a_decode_step_starts_at_each_rows_own_length():
    layout = layouts.quadratic(jnp.array([1, 3]), draft_len=2, block_len=2)
    own = """
        x . . . . .
        x x . . . .
        x . x x . .
        x . x x . .
        x x . . x x
        x x . . x x
    """
    np.testing.assert_array_equal(layout.attention_mask, [drawn(own)] * 2)
    assert layout.cached_len.tolist() == [[1] * 6, [3] * 6]
    assert layout.position.tolist() == [[1, 2, 2, 3, 3, 4], [3, 4, 4, 5, 5, 6]]
