import shutil

import pytest
from gguf import Keys

from tests.support import ROOT
from tidar_jax.checkpoints import sampling_defaults
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.files import write_json


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"do_sample": True, "top_k": 20, "top_p": None}, {"temperature": 1, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"temperature": 0.6, "max_new_tokens": 9}, {"temperature": 0.6}),
    ],
)
def test_a_folder_s_come_from_its_generation_config(tmp_path, config, expected):
    folder = shutil.copytree(ROOT / "tests/formats/v1/export", tmp_path / "model")
    write_json(folder / "generation_config.json", config)
    assert read_model(folder).sampling_defaults == expected


def test_a_gguf_file_s_have_the_keys_of_the_gguf_package():
    metadata = {Keys.General.SAMPLING_TEMP: 0.5, Keys.General.SAMPLING_PENALTY_REPEAT: 1.25}
    assert sampling_defaults.from_gguf(metadata) == {"temperature": 0.5, "repetition_penalty": 1.25}
