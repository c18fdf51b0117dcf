import json
import tracemalloc

import numpy as np
import pytest
import tensorflow_datasets as tfds

from tidar_jax.data import prepared
from tidar_jax.data.prepared import RowLimits, prepare
from tidar_jax.data.sources import Source
from tidar_jax.errors import UsageError
from tidar_jax.files import write_log
from tidar_jax.text.tokenizer import train_tokenizer

BYTES = train_tokenizer([], 257)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDAR_DATA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def source_of(tmp_path, texts):
    write_log(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    return Source(source=str(tmp_path / "a.jsonl"))


def text_of(rows):
    return BYTES.decode(np.concatenate([row["tokens"] for row in rows]).tolist())


def test_it_is_an_ordinary_tfds_data_set_and_is_packed_once(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(prepared, "TOKENS_PER_SHARD", 16)
    source = source_of(tmp_path, ["Once upon", " a time there", " was a cat."])
    first = prepare(source, BYTES, [0], RowLimits(8))
    [folder] = cache.glob("*/")
    assert len(list(folder.glob("*.array_record-*"))) == 3
    rows = tfds.builder_from_directory(folder).as_data_source("train")
    assert text_of(rows) == text_of(first.rows) == "Once upon a time there was a cat."

    with monkeypatch.context() as unreadable:
        unreadable.setattr(prepared, "read_documents", None)
        assert prepare(source, BYTES, [0], RowLimits(8)).digest == first.digest
    edited = prepare(
        source_of(tmp_path, ["Once upon", " a time there", " was a dog."]), BYTES, [0], RowLimits(8)
    )
    assert edited.digest != first.digest and "dog" in text_of(edited.rows)
    assert len(prepare(source, BYTES, [0], RowLimits(16)).rows[0]["tokens"]) == 16

    manifest = json.loads((folder / "tidar.json").read_text()) | {"format_version": 2}
    (folder / "tidar.json").write_text(json.dumps(manifest))
    with pytest.raises(UsageError, match="format version 2"):
        prepared.read(folder)


def test_a_cap_stops_the_reading_and_a_bad_row_leaves_no_data_set(tmp_path, cache):
    source = source_of(tmp_path, ["x" * 999] * 1000 + [5])
    with pytest.raises(UsageError, match="line 1001"):
        prepare(source, BYTES, [0], RowLimits(100))
    assert not list(cache.glob("*/"))
    assert len(prepare(source, BYTES, [0], RowLimits(100, max_tokens=2500)).rows) == 30


def test_held_out_documents_are_not_packed(tmp_path):
    rows = prepare(source_of(tmp_path, "abcdefghijkl"), BYTES, [0], RowLimits(8, held_out=1)).rows
    assert text_of(rows) == "abcdefghikl"


def test_the_counts_are_logged_even_when_the_rows_are_cached(tmp_path, caplog):
    source = source_of(tmp_path, ["abc"] * 10 + [" ", None])
    with caplog.at_level("INFO", "tidar_jax"):
        for _ in range(2):
            prepared.log_counts(prepare(source, BYTES, [0], RowLimits(8, held_out=1)).counts)
    counts = (
        "9 documents in 5 rows; 27 of 36 tokens are scored; 3 rows left out (1 held out, 2 blank)"
    )
    assert caplog.text.count(counts) == 2


def test_chats_with_no_reply_are_refused(tmp_path):
    write_log(tmp_path / "a.jsonl", [{"messages": [{"role": "user", "content": "Hi"}]}])
    with pytest.raises(UsageError, match="no assistant's turn"):
        prepare(Source(source=str(tmp_path / "a.jsonl")), BYTES, [0], RowLimits(8))


def test_memory_does_not_grow_with_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr("tidar_jax.data.encoding.BATCH_CHARACTERS", 5000)
    monkeypatch.setattr(prepared, "ROWS_PER_WRITE", 16)

    def peak(count):
        source = source_of(tmp_path, ["x" * 1000] * count)
        tracemalloc.start()
        prepare(source, BYTES, [0], RowLimits(1024))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)  # imports
    assert peak(500) < 1.5 * peak(50)
