"""The cache's memory on the host: what rows hold, share and free in each kind of group."""

import pytest

from tidar_jax.engine.scheduling.memory import CacheMemory, RowMemory
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache.groups import FullAttention, RecurrentState, SlidingWindow
from tidar_jax.model.cache.recurrent import StateSpec
from tidar_jax.model.cache.spec import ATTENTION, RECURRENT, CacheSpec, PageSpec

FULL, WINDOW = FullAttention(), SlidingWindow(2 * PAGE_SIZE)


def memory_of(pages, *layers, step_len=48):
    return CacheMemory(CacheSpec({ATTENTION: PageSpec(layers, 1, "float32")}), pages, step_len)


def text_of(*page_tokens):
    return [token for token in page_tokens for _ in range(PAGE_SIZE)]


def written(memory, tokens, namespace="caller"):
    """A row that has been given these tokens, as fast as its reservations allow."""
    length = memory.share(row := RowMemory(), tokens, namespace)
    while length < len(tokens):
        assert memory.reserve(row, len(tokens))
        memory.commit(row, tokens, length := min(row.reserved, len(tokens)))
    return row


def shared_pages(memory, tokens, namespace="caller"):
    length = memory.share(row := RowMemory(), tokens, namespace)
    memory.free(row)
    return length // PAGE_SIZE


def overwrite_idle_pages(memory, count=None):
    allocator = memory.allocators[ATTENTION]
    allocator.release([allocator.take() for _ in range(count or allocator.available)])


def test_a_page_is_shared_only_after_the_same_tokens_and_in_the_same_namespace():
    written(memory := memory_of(4, FULL), text_of(1, 2))
    texts = [text_of(1, 2), text_of(2), text_of(2, 2), text_of(1, 1), text_of(1, 2)[:-1]]
    assert [shared_pages(memory, text) for text in texts] == [2, 0, 0, 1, 1]
    assert shared_pages(memory, text_of(1, 2), "another caller") == 0


def test_a_page_that_was_given_another_text_is_not_found_under_its_old_one():
    memory = memory_of(2, FULL)
    memory.free(written(memory, text_of(1, 2)))
    memory.free(written(memory, text_of(3)))
    assert [shared_pages(memory, text_of(first, 2)) for first in (1, 3)] == [1, 1]


def test_a_prefix_is_shared_only_while_its_window_is_in_the_pool():
    memory, text = memory_of(20, WINDOW, FULL), text_of(*range(12))
    written(memory, text)
    assert [shared_pages(memory, text[: n * PAGE_SIZE]) for n in (5, 11, 12)] == [5, 11, 12]
    overwrite_idle_pages(memory)  # now only the last two pages of the window are left
    assert [shared_pages(memory, text[: n * PAGE_SIZE]) for n in (5, 11, 12)] == [0, 0, 12]


def test_a_prefix_that_full_attention_shortens_needs_the_window_of_the_shorter_prefix():
    memory, text = memory_of(20, WINDOW, FULL), text_of(*range(12))
    row = written(memory, text)
    overwrite_idle_pages(memory)
    memory.groups[1].free(row.tables[1])
    overwrite_idle_pages(memory, memory.allocators[ATTENTION].available - 11)
    assert memory.groups[1].longest_shared(row.page_hashes) == 11
    assert shared_pages(memory, text) == 0


def test_a_window_that_moves_on_leaves_a_shared_page_to_the_row_that_still_needs_it():
    memory, text = memory_of(12, WINDOW), text_of(*range(30))
    slow = written(memory, text[: 4 * PAGE_SIZE])
    written(memory, text)
    overwrite_idle_pages(memory)
    assert memory.share(later := RowMemory(), text[: 6 * PAGE_SIZE], "caller") == 4 * PAGE_SIZE
    assert later.tables[0].held == slow.tables[0].held and len(slow.tables[0].held) == 2


def test_a_reservation_that_does_not_fit_takes_nothing():
    memory = memory_of(4, WINDOW, FULL)
    assert not memory.reserve(row := RowMemory(), 5 * PAGE_SIZE) and not memory.held
    assert memory.reserve(row, 4 * PAGE_SIZE) and memory.usage == 1


@pytest.mark.parametrize("step_len", [48, 512])
def test_the_longest_text_of_a_pool_fits_in_it_and_a_longer_one_does_not(step_len):
    layers = ([SlidingWindow(512)] * 5 + [FULL]) * 4 + [SlidingWindow(512)] * 2  # Gemma 3 1B's
    memory = memory_of(256, *layers, step_len=step_len)
    longest = memory.spec.longest_text(256, 1, step_len)
    assert longest > 5 * 256 * PAGE_SIZE
    row = RowMemory()
    assert memory.fits([(row, longest)]) and not memory.fits([(row, longest + 1)])
    held = [len(table.held) for table in written(memory, [0] * longest).tables]
    assert held == [512 // PAGE_SIZE] * 6 + [longest // PAGE_SIZE]


def hybrid_memory(slots, idle_pages=None):
    """A slot is as large as 1,000 pages, so only slots run short."""
    states = StateSpec(RecurrentState((2000, PAGE_SIZE), None), (0,))
    spec = CacheSpec({ATTENTION: PageSpec((None, FULL), 1, "float32"), RECURRENT: states})
    memory = CacheMemory(spec, 1000 * (slots - 6) + 999, 48, idle_pages)
    assert memory.allocators[RECURRENT].count == slots
    return memory


def test_a_text_continues_only_from_a_state_that_was_saved_within_it():
    memory = hybrid_memory(16)
    memory.free(written(memory, text_of(*range(14))))
    texts = [text_of(*range(count), 99, 99, 99, 99) for count in (3, 4, 7, 11, 14)]
    assert [shared_pages(memory, text) for text in texts] == [0, 4, 4, 8, 12]
    assert shared_pages(memory, text_of(*range(14)), "another caller") == 0
    assert not memory.held


def test_a_long_text_evicts_its_own_states_before_those_where_texts_part():
    memory, system = hybrid_memory(14), text_of(*range(22))
    for user in (100, 200):
        memory.free(written(memory, system + text_of(*range(user, user + 20))))
    memory.free(written(memory, long := text_of(*range(300, 500))))
    assert shared_pages(memory, system + text_of(7)) == 20
    assert shared_pages(memory, system + text_of(*range(100, 121))) == 40
    assert [shared_pages(memory, long[: pages * PAGE_SIZE]) for pages in (200, 150)] == [196, 128]


def test_with_no_slot_to_spare_a_row_saves_nothing_and_still_grows():
    memory = hybrid_memory(6)
    rows = [written(memory, text_of(token)) for token in range(5)]
    assert memory.fits([(RowMemory(), 640)], growing_rows=5)
    rows.append(written(memory, text_of(*range(10, 50))))
    assert shared_pages(memory, text_of(*range(10, 50))) == 0
    assert not memory.reserve(RowMemory(), 1)


def test_in_a_small_default_pool_a_long_reply_does_not_evict_the_end_of_its_prompt():
    memory, prompt = hybrid_memory(9, idle_pages=999), text_of(*range(57))
    memory.share(row := RowMemory(), prompt, "caller")
    text = prompt + text_of(*range(100, 200))
    for length in range(PAGE_SIZE, len(text), PAGE_SIZE):
        assert memory.reserve(row, length)
        memory.commit(row, text, length)
    memory.free(row)
    assert shared_pages(memory, prompt + text_of(7)) == 56
