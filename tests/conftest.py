import gc
import importlib.metadata
import os
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # test processes share a GPU
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # `datasets` would report each use of a local folder
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # it slows tracing
if os.environ["JAX_PLATFORMS"] == "cpu":
    # Tiny models take longer to optimise than to run. `XLA_FLAGS= make test` does so in full.
    quick = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        quick += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", quick)

import filelock
import jax
import pytest

import tidar_jax
from tests.support import ROOT, SMOLLM2, downloaded, require, story_prompts
from tidar_jax.engine.planning import costs
from tidar_jax.engine.references import References
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.files import write_log
from tidar_jax.kernels import native
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.train import train

gc.set_threshold(200_000, 50, 100)  # by default, collecting takes a tenth of the tests' time


def pytest_collection_modifyitems(items):
    """Orders the test files. Those that train a shared model start first, each with a different
    model, so that no process waits. The quickest files come last, and fill the gaps."""
    first = [
        "training/test_drafter.py",
        "training/test_resuming.py",
        "engine",
        "decoding",
        "training",
    ]

    def rank(item):
        path = str(item.path.relative_to(ROOT / "tests"))
        return next((at for at, start in enumerate(first) if path.startswith(start)), len(first))

    items.sort(key=rank)


@pytest.fixture(scope="session", autouse=True)
def shared(tmp_path_factory):
    """A folder for what all the test processes share: compiled programs, data and trained runs."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    if kept := os.environ.get("TIDAR_TEST_CACHE"):  # saves the training at each later start
        folder = Path(kept)
        folder.mkdir(parents=True, exist_ok=True)
    os.environ["TIDAR_DATA_CACHE"] = str(folder / "data")
    os.environ["XDG_DATA_HOME"] = str(folder / "taught")  # so that `load` finds none of the user's
    settings = {
        "jax_compilation_cache_dir": str(folder / "xla"),
        "jax_persistent_cache_min_compile_time_secs": 0.02,
    }
    for name, value in settings.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)
    return folder


@pytest.fixture(scope="session", autouse=True)
def real_costs():
    """Fixes the planner's costs, so that no plan depends on a timing. Yields the real costs."""
    real = [(costs, "CPU"), (costs, "FREE_TOKENS")]
    real += [(costs.Costs, "learn"), (costs.Costs, "learn_host")]
    real = [(owner, name, getattr(owner, name)) for owner, name in real]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "CPU", costs.CPU._replace(weight_bytes=4e4, free_tokens=6))
        patch.setattr(costs, "FREE_TOKENS", {})
        patch.setattr(costs.Costs, "learn_host", lambda *_: None)
        patch.setattr(costs.Costs, "learn", lambda *_: None)
        yield real


@pytest.fixture
def real_learning(real_costs, monkeypatch):
    for owner, name, real in real_costs:
        if owner is costs.Costs:
            monkeypatch.setattr(owner, name, real)


@pytest.fixture(scope="session", autouse=True)
def real_uses_index():
    """Tests decode the same prompts again and again. With the suffix index they would draft from
    the earlier replies, and so no longer test the drafter, or the rejection of drafts."""
    real = References.uses_index
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(References, "uses_index", lambda *_: False)
        yield real


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled program uses memory maps. Past Linux's limit of 65,530, XLA aborts."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def switched_off(request, monkeypatch, real_costs, real_uses_index):
    """Bursts are one more program to compile, so only the tests that are marked have them."""
    marks = {mark.name for mark in request.node.iter_markers()}
    if marks & {"suffix_index", "default_path"}:
        monkeypatch.setattr(References, "uses_index", real_uses_index)
    if "default_path" in marks:
        for owner, name, real in real_costs:
            monkeypatch.setattr(owner, name, real)
    elif not marks & {"bursts", "slow"}:
        monkeypatch.setattr(EngineSizes, "runs_bursts", False)


def trained_once(config, folder):
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            train(config, folder)
    return folder


@pytest.fixture(params=native.INSTRUCTION_SETS)
def each_kernel_build(request, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", request.param)
    if jax.default_backend() != "cpu":
        pytest.skip("the kernels are for a CPU")
    require(native.instruction_set(), "the CPU kernels are not built")
    if native.instruction_set() != request.param:
        pytest.skip(f"this processor has no {request.param}")


@pytest.fixture(scope="session")
def smoke_run(shared):
    return trained_once(read_config("smoke", {"keep_checkpoints": 10}), shared / "smoke")


@pytest.fixture(scope="session")
def joint_run(shared):
    """A model partly trained on the shipped stories, whose drafts are sometimes right up to K =
    8."""
    overrides = {
        "drafter.draft_len": 8,
        "model.context_len": 640,
        "stages.ar.steps": 0,
        "stages.tidar.steps": 300,
        "stages.tidar.learning_rate": 5e-3,
        "stages.tidar.blocks": 8,
        "log_every": 20,
        "checkpoint_every": 1000,
    }
    return trained_once(read_config("smoke", overrides), shared / "joint")


@pytest.fixture(scope="session")
def drafter_config(shared, joint_run, joint_model):
    prompts = shared / "prompts.jsonl"  # it must last as long as the run that names it
    with filelock.FileLock(prompts.with_suffix(".lock")):
        write_log(prompts, [{"prompt": prompt} for prompt in story_prompts(joint_model, 32)])
    overrides = {
        "dtype": "float32",
        "model.pretrained": str(joint_run),
        "drafter": {
            "draft_len": 8,
            "layers": 1,
            "head_width": 64,
            "shortlist_size": 240,
            "copy_match": 3,
        },
        "data": {"train": str(prompts), "seq_len": 80},
        "answers": {"count": 32, "max_new_tokens": 40, "temperature": 0, "sampled_share": 1},
        "stages.draft": {
            "steps": 300,
            "blocks": 8,
            "learning_rate": 1e-2,
            "warmup_steps": 20,
            "loss": {"slot_decay": 1, "greedy_temperature": 0.5},
        },
    }
    return read_config("drafter", overrides)


@pytest.fixture(scope="session")
def drafter_run(shared, drafter_config):
    """A late-entry drafter with a head and a shortlist, on the joint run's frozen backbone."""
    return trained_once(drafter_config, shared / "drafter")


@pytest.fixture(scope="session")
def pointer_run(shared, joint_run, drafter_run):
    changes = {
        "dtype": "float32",
        "model.pretrained": str(joint_run),
        "drafter.shortlist_size": 240,
        "data.seq_len": 80,
        "answers": {"given": str(drafter_run / "answers.jsonl"), "max_new_tokens": 40},
        "stages.draft": {"steps": 200, "blocks": 8, "learning_rate": 1e-2},
    }
    return trained_once(read_config("pointer", changes), shared / "pointer")


@pytest.fixture(scope="session")
def joint_model(joint_run):
    return tidar_jax.load(joint_run, dtype="float32")


@pytest.fixture(scope="session")
def drafter_model(drafter_run):
    return tidar_jax.load(drafter_run, dtype="float32")


@pytest.fixture(scope="session")
def smollm2():
    return downloaded(SMOLLM2)
