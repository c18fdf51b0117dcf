import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # test processes share a GPU

import jax
import pytest

import tidar_jax
from tests.support import require, story_prompts
from tidar_jax.files import write_log
from tidar_jax.kernels import native
from tidar_jax.training.config_file import read_config
from tidar_jax.training.loop import train


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("xla"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)


@pytest.fixture(params=["auto", "portable"])
def each_kernel_build(request, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", request.param)
    if jax.default_backend() != "cpu":
        pytest.skip("the kernels are for a CPU")
    require(native.instruction_set(), "the CPU kernels are not built")


@pytest.fixture(scope="session")
def joint_run(tmp_path_factory):
    """Half-learns the shipped stories, so that its drafts are sometimes right up to K = 8."""
    folder = tmp_path_factory.mktemp("joint")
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
    train(read_config("smoke", overrides), folder)
    return folder


@pytest.fixture(scope="session")
def drafter_config(tmp_path_factory, joint_run, joint_model):
    prompts = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    write_log(prompts, [{"prompt": prompt} for prompt in story_prompts(joint_model, 32)])
    overrides = {
        "dtype": "float32",
        "model.pretrained": str(joint_run),
        "drafter": {"draft_len": 8, "layers": 1, "head_width": 64, "shortlist_size": 240},
        "data": {"train": str(prompts), "seq_len": 80},
        "answers": {"count": 32, "max_new_tokens": 40},
        "stages.draft": {
            "steps": 300,
            "blocks": 8,
            "learning_rate": 1e-2,
            "loss": {"slot_decay": 1},
        },
    }
    return read_config("drafter", overrides)


@pytest.fixture(scope="session")
def drafter_run(tmp_path_factory, drafter_config):
    """A late-entry drafter with a head and a shortlist, on the joint run's frozen backbone."""
    folder = tmp_path_factory.mktemp("drafter")
    train(drafter_config, folder)
    return folder


@pytest.fixture(scope="session")
def joint_model(joint_run):
    return tidar_jax.load(joint_run, dtype="float32")


@pytest.fixture(scope="session")
def drafter_model(drafter_run):
    return tidar_jax.load(drafter_run, dtype="float32")
