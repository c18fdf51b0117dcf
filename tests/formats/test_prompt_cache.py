"""A prompt cache of format version 1 is still found and read. See record.py."""

import shutil
from pathlib import Path

from tidar_jax.engine.prompt_cache import cache
from tidar_jax.engine.prompt_cache.folder import PromptFolder, units_in
from tidar_jax.engine.scheduling.memory import RowMemory


def test_its_units_have_the_names_and_the_contents_that_they_had(
    tmp_path, monkeypatch, joint_model
):
    copy = shutil.copytree(Path(__file__).with_name("prompt_cache_v1"), tmp_path / "stored")
    monkeypatch.setattr(cache, "identity_of", lambda model: b"a model")
    stored = cache.PromptCache(PromptFolder(copy, 1 << 20), joint_model)
    (row := RowMemory(namespace=b"a namespace")).digest(range(32), 32)
    for page, page_hash in enumerate(row.page_hashes):
        name = stored.name_of(cache.Unit(("a client", "a salt"), 0, page_hash))
        assert stored.folder.read_into(name, contents := bytearray(14))
        assert contents == b"keys %dvalues %d" % (page, page)
    assert len(list(units_in(stored.folder.path))) == 2
