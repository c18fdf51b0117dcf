"""The prompt cache's files: private, bounded, checked, and safe beside other files and writers."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tidar_jax.cli.main import main
from tidar_jax.engine.prompt_cache.folder import (
    HEADER,
    SUBFOLDER,
    PromptFolder,
    file_name,
    units_in,
)

SIZE, LIMIT = 8192 - HEADER.size, 12 * 8192
"""Ten units fit, beside the small files."""


def name(number):
    return file_name(hashlib.sha256(b"%d" % number).digest())


def write(folder, number, used_ns=None):
    folder.write(name(number), [bytes([number]) * SIZE], used_ns or 10**9 * (number + 1))


def kept(folder):
    return {n for n in range(200) if folder.read_into(name(n), bytearray(SIZE))}


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def test_only_its_user_can_read_it_whatever_the_umask(tmp_path):
    previous = os.umask(0)
    try:
        write(folder := PromptFolder(tmp_path / "new", LIMIT), 0)
        folder.salt()
    finally:
        os.umask(previous)
    paths = list(tmp_path.rglob("*"))
    assert len(paths) >= 5 and not any(path.stat().st_mode & 0o077 for path in paths)


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    (folder := PromptFolder(tmp_path, LIMIT)).create()
    foreign = [folder.path / "notes.txt", folder.path / f"{'0' * 56}.kv", tmp_path / name(150)]
    for path in foreign:
        path.touch()
        os.utime(path, ns=(0, 0))
    for number in range(30):
        write(folder, number)
        assert folder.touch(name(0), SIZE, 10**9 * (number + 2))
        assert size_of(tmp_path) <= LIMIT
    assert {0, *range(23, 30)} <= kept(folder) <= {0, *range(21, 30)}
    assert all(path.exists() for path in foreign)


def test_a_text_that_is_larger_than_the_folder_keeps_its_start(tmp_path):
    folder = PromptFolder(tmp_path, LIMIT)
    for page in range(30):
        write(folder, page, 10**12 - 10**9 * page)
    assert kept(folder) == set(range(8))


def test_a_lower_limit_applies_from_the_first_write(tmp_path):
    for number in range(20):
        write(PromptFolder(tmp_path, 10 * LIMIT), number)
    (tmp_path / SUBFOLDER / "size").write_text("0")
    write(PromptFolder(tmp_path, LIMIT), 20)
    assert size_of(tmp_path) <= LIMIT


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: own[:-1],
        lambda own, other: b"",
        lambda own, other: own[:-1] + b"?",
        lambda own, other: own[:8] + b"\2" + own[9:],
        lambda own, other: other,
    ],
    ids=["torn", "empty", "a changed byte", "another version", "another unit"],
)
def test_a_damaged_file_is_not_read_and_is_written_again(tmp_path, damage):
    folder = PromptFolder(tmp_path, LIMIT)
    write(folder, 0), write(folder, 1)
    own, other = folder.path / name(0), folder.path / name(1)
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert kept(folder) == {1}
    write(folder, 0)
    assert kept(folder) == {0, 1}


def test_two_writers_share_one_salt_and_one_limit(tmp_path):
    def work(first):
        folder = PromptFolder(tmp_path, LIMIT)
        salt = folder.salt()
        for number in range(first, 100, 2):
            write(folder, number)
        return salt

    with ThreadPoolExecutor(2) as threads:
        assert len(set(threads.map(work, [0, 1]))) == 1
    folder = PromptFolder(tmp_path, LIMIT)
    assert size_of(tmp_path) <= LIMIT and 99 in kept(folder)
    assert len(kept(folder)) == len(list(units_in(folder.path)))


def test_a_file_or_a_link_in_its_place_is_refused_before_the_model_is_read(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    (tmp_path / SUBFOLDER).symlink_to(tmp_path)
    for path in (tmp_path / "file", tmp_path):
        assert main(f"serve --model none --chat Hi --prompt-cache {path}".split()) == 2
        assert "--prompt-cache: cannot use" in capsys.readouterr().err
