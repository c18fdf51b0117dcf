import pytest

from tidar_jax.text.truncation import shortened

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
CHAT = [
    {"role": ROLES[name[0]], "content": name}
    for name in ["s0", "u1", "a2", "u3", "a4", "t5", "t6", "a7", "t8"]
]


@pytest.mark.parametrize(
    ("room", "kept"),
    [(9, "012345678"), (8, "0345678"), (6, "0378"), (4, "0378"), (1, "0378")],
)
def test_the_oldest_turns_go_but_not_the_system_s_or_the_open_question(room, kept):
    turns = shortened(CHAT, lambda chat: len(chat) <= room)
    assert "".join(turn["content"][1] for turn in turns) == kept
