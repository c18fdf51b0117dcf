import pytest

from tidar_jax.data.sources import read_documents, read_prompts
from tidar_jax.errors import UsageError

DOCUMENTS = ["One\nday", "Café\u2028two"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.JSONL", '\n{"text": "One\\nday"}\n \n{"id": 1, "text": "Café\u2028two"}'),
        ("a.txt", "One\nday\n<|endoftext|>\n\nCafé\u2028two\n<|endoftext|>\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, newline, encoding):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert read_documents(str(tmp_path / name)) == DOCUMENTS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        (b'{"text": "a"}\n\n{"story": "b"}', "line 3 has no 'text'"),
        (b'{"text": 5}', "line 1: 'text' cannot be of type int"),
        (b"[1]", "line 1 is not a JSON object"),
        (b"\n\n", "empty"),
        ('{"text": "a"}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files_are_named(tmp_path, content, cause):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        read_documents(str(tmp_path / "a.jsonl"))


def test_a_text_file_holds_a_prompt_on_each_line(tmp_path):
    (tmp_path / "p.txt").write_bytes(b"\xef\xbb\xbfOne\r\n\r\nTwo\r\n")
    assert [prompt for _, prompt in read_prompts(str(tmp_path / "p.txt"))] == ["One", "Two"]
