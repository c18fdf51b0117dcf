import os
import warnings

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tidar_jax.engine.loading import runtime


@pytest.fixture
def folder(tmp_path):
    settings = {"compilation_cache_dir": str(tmp_path), "persistent_cache_min_compile_time_secs": 0}
    before = {name: getattr(jax.config, f"jax_{name}") for name in settings}
    for values in (settings, before):
        for name, value in values.items():
            jax.config.update(f"jax_{name}", value)
        compilation_cache.reset_cache()
        if values is settings:
            yield tmp_path


@pytest.mark.parametrize("share_left", [0, 0.5])
def test_a_compilation_that_is_cut_short_is_stored_again(folder, share_left):
    def run():
        return jax.jit(lambda x: 2 * x + 1)(3.0)

    runtime.keep_compilations()
    run()
    [path] = folder.glob("*lambda*")
    os.truncate(path, cut := int(path.stat().st_size * share_left))
    with warnings.catch_warnings(action="error"):
        assert run() == 7
        stored = path.stat()
        assert run() == 7
    assert stored.st_size > cut and path.stat().st_mtime_ns == stored.st_mtime_ns
