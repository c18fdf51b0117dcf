import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from tests.support import random_params, recent_text, sources_with
from tidar_jax.decoding.state import NO_TOKEN, Draft
from tidar_jax.decoding.tree import BEAM, grow, with_chain
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.model import layout as layouts

DEPTHS = 3


def tree_of(params, rows, recent, block, size):
    return grow(sources_with(params, rows, recent, block), recent, size)[0]


def grown(params, text, size, block):
    """Each draft's path from the anchor."""
    traced = jax.jit(tree_of, static_argnums=4)
    draft, paths = traced(params, *recent_text([text]), block[None], size - 1), [()]
    for token, parent in zip(draft.tokens[0].tolist(), draft.parents[0].tolist(), strict=True):
        paths.append((*paths[parent], token))
    return paths[1:]


def test_a_draft_attends_to_its_ancestors():
    layout = layouts.tree(jnp.array([10]), jnp.array([[0, 1, 0, 2, 4]]))
    drawn = [
        "".join(".x"[attention_mask] for attention_mask in row)
        for row in layout.attention_mask[0].tolist()
    ]
    assert drawn == ["x.....", "xx....", "xxx...", "x..x..", "xxx.x.", "xxx.xx"]
    assert layout.position.tolist() == [[10, 11, 12, 11, 13, 14]]


@pytest.mark.parametrize("seed", range(3))
def test_the_drafts_are_the_likeliest_of_a_plain_beam_search(seed):
    params = random_params(Adapters(DEPTHS + 1, head_width=16, shortlist_size=30))
    block = 2 * np.random.default_rng(seed).normal(size=(DEPTHS, 32)).astype("f4")
    tips, probabilities = {(): 1.0}, {}
    for mask in jnp.asarray(block):
        longer = {}
        for path, probability in tips.items():
            q = special.softmax(
                params.draft_logits(params.draft_states(mask, jnp.array((7, *path)[-1])))
            )
            tokens = params.draft_vocabulary.tolist()
            longer |= {
                (*path, token): probability * child_probability
                for token, child_probability in zip(tokens, q, strict=True)
            }
        tips = {path: longer[path] for path in sorted(longer, key=longer.get)[-BEAM:]}
        probabilities |= tips
    assert (
        grown(params, [3, 7], 7, block)
        == sorted(probabilities, key=probabilities.get, reverse=True)[:6]
    )


def test_the_search_stops_at_drafts_that_are_too_unlikely():
    params = random_params(Adapters(DEPTHS + 1, head_width=16, shortlist_size=30, lookup_match=2))
    block = np.random.default_rng(0).normal(size=(1, DEPTHS, 32)).astype("f4")
    block = jnp.asarray(block)
    rows, recent = recent_text([[3, 7, 4, 3, 7]])
    grow_from = jax.jit(lambda p: grow(sources_with(params, rows, recent, block), recent, 11, p)[0])
    whole = grow_from(0.0)
    best = whole.probability[0, 0]
    kept, cut = grow_from(0.99 * best), grow_from(1.01 * best)
    assert (kept.parents[kept.probability > 0] > 0).any()
    first_level = whole.tokens[(whole.parents == 0) & (whole.probability > 0)]
    assert cut.tokens[cut.probability > 0].tolist() == first_level.tolist()


def test_a_long_prompt_lookup_match_runs_deeper_than_the_masks():
    params = random_params(Adapters(DEPTHS + 1, lookup_match=3))
    quoted = list(range(10, 30))
    paths = grown(params, [*quoted, 1, *quoted[:6]], 7, np.zeros((DEPTHS, 32), "f4"))
    assert paths == [tuple(quoted[6:end]) for end in range(7, 13)]


def test_growing_a_tree_never_sorts_the_vocabulary():
    params = random_params(Adapters(DEPTHS + 1, shortlist_size=37, lookup_match=3))
    traced = jax.jit(lambda block: tree_of(params, *recent_text([[3, 7]]), block, 5))
    program = traced.lower(jnp.zeros((1, DEPTHS, 32))).compile().as_text()
    assert ",37]" in program
    assert not [line for line in program.splitlines() if " sort(" in line and ",37]" in line]


def test_a_chain_joins_a_tree_as_a_sum_over_their_paths():
    def paths(draft):
        found, by_index = {}, [()]
        for token, parent, probability in zip(*(x.tolist() for x in draft), strict=True):
            by_index.append((*by_index[parent], token))
            found |= {by_index[-1]: probability} if token != NO_TOKEN else {}
        return found

    rng, size, batch = np.random.default_rng(0), 7, 100
    parents = rng.integers(np.arange(1, size + 1), size=(batch, size))
    siblings_before = np.tril(parents[:, :, None] == parents[:, None], -1).sum(-1)
    tree = (siblings_before, parents, -np.sort(-rng.random((batch, size))))
    offered = np.arange(size) < rng.integers(size + 1, size=(batch, 1))
    tokens = np.where(offered, rng.choice(3, (batch, size), p=[0.7, 0.2, 0.1]), NO_TOKEN)
    chain = (
        tokens,
        0 * parents + np.arange(size),
        (rng.random(tokens.shape) ** 0.3).cumprod(1) * offered,
    )
    drafts = (Draft(*x, np.full(tokens.shape, s, "i1")) for x, s in ((tree, 0), (chain, 3)))
    joined = jax.device_get(jax.jit(with_chain)(*drafts))
    for row in range(batch):
        in_tree, in_chain = (paths([x[row] for x in one]) for one in (tree, chain))
        expected = {path: q + (1 - q) * in_tree.get(path, 0) for path, q in in_chain.items()}
        for path in in_tree.keys() - in_chain.keys():
            shared = sum(path[:end] in in_chain for end in range(1, len(path)))
            expected[path] = in_tree[path] * (1 - chain[2][row, shared])
        found = paths([x[row] for x in (joined.tokens, joined.parents, joined.probability)])
        assert list(found) == sorted(expected, key=expected.get, reverse=True)[:size]
        assert found == pytest.approx({path: expected[path] for path in found}, abs=1e-6)
        assert joined.source[row].tolist() == [3 * (path in in_chain) for path in found]
