import bz2
import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tensorflow_datasets as tfds

from tidar_jax.data import readers
from tidar_jax.data.sources import Source, held_out, not_held_out, read_documents, read_prompts
from tidar_jax.errors import UsageError

DOCUMENTS = ["One\nday", "Café\u2028two"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def read(source, reader=read_documents, **keys):
    return [document.content for document in reader(Source(source=str(source), **keys))]


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.JSONL",
            '\n{"text": "One\\nday"}\n \n{"text": null}\n{"id": 1, "Text": "Café\u2028two"}',
        ),
        (
            "a.json",
            ' [\n{"text": "One\\nday"},\n{"text": ""}, {"id": 1.5, "Text": "Café\u2028two"}]\n',
        ),
        ("a.csv", 'id;Text\n1;"One\nday"\n\n2;\n3;Café\u2028two\n'),
        ("joined.jsonl", '{"text": "One\\nday"}\n\ufeff{"text": "Café\u2028two"}\n\ufeff\n'),
        ("a.txt", "One\nday\n<|endoftext|>\n\nCafé\u2028two\n<|endoftext|>\n"),
    ],
)
def test_common_variants_of_each_file_format_are_read(tmp_path, name, text, newline, encoding):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert read(tmp_path / name) == DOCUMENTS
    for suffix, compress in {"GZ": gzip.compress, "bz2": bz2.compress, "zst": zstd}.items():
        (tmp_path / f"{name}.{suffix}").write_bytes(compress((tmp_path / name).read_bytes()))
        assert read(tmp_path / f"{name}.{suffix}") == DOCUMENTS


def test_parquet_holds_text_or_chats_in_any_column(tmp_path):
    path = tmp_path / "a.parquet"
    write_parquet(path, messages=[None, CHAT], text=["a", None], content=DOCUMENTS)
    path.with_suffix(".parquet.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read(path) == read(path.with_suffix(".parquet.gz")) == ["a", CHAT]
    assert read(path, column="content") == DOCUMENTS


def test_the_nulls_that_parquet_adds_are_not_read(tmp_path):
    tools = [[{"type": "function", "function": {"name": "a", key: "b"}}] for key in "xy"]
    write_parquet(tmp_path / "a.parquet", messages=[CHAT, CHAT], tools=tools)
    (tmp_path / "metadata.csv").write_text("id,licence\n1,MIT")
    assert [document.tools for document in read_documents(Source(source=str(tmp_path)))] == tools


def test_a_folder_or_a_pattern_is_its_files_in_order(tmp_path, caplog):
    for name in ("b/2.txt", "a.txt", "README.md", ".cache/3.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == ["a.txt", "b/2.txt"]
    assert read(tmp_path / "*" / "*.txt") == ["b/2.txt"]
    readers.warn_of_skipped_files(str(tmp_path))
    assert "Skipped 1 files of an unknown kind" in caplog.text and "README.md" in caplog.text


def test_jsonl_under_the_name_of_a_text_file_gets_a_warning(tmp_path, caplog):
    (tmp_path / "a.jsonl.txt").write_text(line := json.dumps({"messages": CHAT}))
    assert read(tmp_path / "a.jsonl.txt") == [line] and "looks like JSONL" in caplog.text


def test_a_long_text_is_split_at_line_ends_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_TEXT_LEN", 64)
    lines = [f"line {number}" for number in range(100)]
    (tmp_path / "a.txt").write_text("\n".join(lines) + "<|endoftext|>" + "x" * 200)
    pieces = read(tmp_path / "a.txt")
    assert max(map(len, pieces)) <= 72
    assert "\n".join(piece for piece in pieces if "line" in piece).split("\n") == lines
    assert "".join(piece for piece in pieces if "line" not in piece) == "x" * 200


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"story": "b"}', "line 3 has no 'messages' or .*'text'"),
        ("a.jsonl", b'{"text": 5}', "line 1: 'text' must be text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1: 'text' is not valid Unicode"),
        ("a.jsonl", b"1", "line 1 is not a JSON object"),
        ("a.json", b'[\n{"text": "a"},\n{"text"', "not a valid JSON array"),
        ("a.json", b'[{"text": "a"}, 5]', "row 2 is not a JSON object"),
        ("a.txt", "A story".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.zst", zstd(b"story" * 99)[:-4], "cut short"),
        ("a.txt.bz2", b"story", "damaged"),
        ("a.jsonl", b"\n\n", "empty"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(b"story" * 99, mtime=0)[:-9], "cut short"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.csv", b"story\na", "needs a header"),
        ("a.csv", b"text\na,b", "line 2 has more cells"),
    ],
)
def test_bad_files_are_reported_with_their_location(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        read(tmp_path / name)


def test_prompts_are_lines_or_conversations_before_their_last_reply(tmp_path):
    (tmp_path / "p.txt").write_bytes(b"\xef\xbb\xbfOne\r\n\r\nTwo\r\n")
    assert read(tmp_path / "p.txt", read_prompts) == ["One", "Two"]
    (tmp_path / "p.jsonl").write_text(json.dumps({"messages": CHAT}))
    assert read(tmp_path / "p.jsonl", read_prompts) == [CHAT[:1]]
    shouted = [CHAT[0], CHAT[1] | {"role": "ASSISTANT"}]
    (tmp_path / "p.jsonl").write_text(json.dumps({"messages": shouted}))
    assert read(tmp_path / "p.jsonl", read_prompts) == [CHAT[:1]]


def test_held_out_documents_are_exactly_those_not_trained_on():
    kept = list(held_out(iter(range(50)), 3))
    assert kept == [9, 19, 29]
    assert list(not_held_out(iter(range(50)), 3)) == [n for n in range(50) if n not in kept]


@pytest.mark.thorough
def test_a_data_set_in_the_hubs_layout_is_read_by_subset_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    hub = tmp_path / "web"
    write_parquet(hub / "sample" / "train-00000-of-00002.parquet", text=DOCUMENTS)
    write_parquet(hub / "sample" / "test-00000-of-00001.parquet", text=["held"])
    write_parquet(hub / "chat" / "train_sft-00000-of-00001.parquet", prompt=["Hi"], messages=[CHAT])
    (hub / "sample" / "train-00001-of-00002.parquet").write_text("never downloaded")
    configs = [
        {"config_name": name, "data_files": [{"split": s, "path": f"{name}/{s}-*"} for s in splits]}
        for name, splits in {"sample": ["train", "test"], "chat": ["train_sft"]}.items()
    ]
    (hub / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert read(f"hf:{hub}", subset="sample", split="test") == ["held"]
    assert read(f"hf:{hub}", subset="chat", split="train_sft") == [CHAT]
    documents = read_documents(Source(source=f"hf:{hub}", subset="sample"))
    assert [next(documents).content for _ in DOCUMENTS] == DOCUMENTS
    with pytest.raises(UsageError, match="cannot read hf:"):
        next(documents)
    with pytest.raises(UsageError, match="train_sft"):
        read(f"hf:{hub}", subset="chat")


def test_a_tfds_data_set_is_read_by_name_or_folder(tmp_path, monkeypatch):
    class TidarFables(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": np.str_})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from enumerate({"text": text} for text in DOCUMENTS)

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    assert read("tfds:tidar_fables") == DOCUMENTS
    assert read(f"tfds:{tmp_path}/tidar_fables/1.0.0") == DOCUMENTS
    with pytest.raises(UsageError, match=r"cannot read tfds:.*nothing"):
        read("tfds:tidar_fables", split="nothing")


def test_a_builder_that_needs_tensorflow_names_the_extra(monkeypatch):
    def data_source(*_, **__):
        raise ModuleNotFoundError("No module named 'tensorflow'")

    monkeypatch.setattr(tfds, "data_source", data_source)
    with pytest.raises(UsageError, match=r"tidar-jax\[tfds\]"):
        read("tfds:stories")


@pytest.mark.parametrize("text", ['{"text": "a"}\n{"text": "b"}', '[{"text": "a"}, {"text": "b"}]'])
def test_json_in_a_file_with_an_unknown_suffix_is_read_as_rows(tmp_path, text):
    (path := tmp_path / "train.jsonl.part1").write_text(text, "utf-8-sig")
    assert read(path) == ["a", "b"]
