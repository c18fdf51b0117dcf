"""The functions for researchers, and the manual's page that shows them."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import tidar_jax
from tests.support import REFERENCES, ROOT
from tidar_jax.cli.main import main
from tidar_jax.errors import UsageError


def test_forward_gives_the_logits_of_transformers_and_the_states_that_lead_to_them():
    model, reference = (
        tidar_jax.load(REFERENCES / "llama"),
        load_file(REFERENCES / "llama.safetensors"),
    )
    last, weights = model.params.config.layers, model.params.weights["backbone"]
    out = tidar_jax.forward(model, reference["prompt"], layers=[0, 1, -1])
    np.testing.assert_allclose(out.logits, reference["logits"], atol=1e-3)
    np.testing.assert_allclose(
        out.hidden_states[0], weights["embedding"][jnp.array(reference["prompt"])]
    )
    readout = model.params.readout[jnp.arange(model.params.config.vocab_size)]
    np.testing.assert_allclose(out.hidden_states[-1] @ readout.T, out.logits, atol=1e-4)
    with pytest.raises(UsageError, match=f"from 0 to {last}"):
        tidar_jax.forward(model, [1], layers=[last + 1])
    with pytest.raises(UsageError, match="needs a run folder"):
        tidar_jax.load(REFERENCES / "llama", step=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "families/granite", "families/qwen3_5"])
def test_hidden_states_are_numbered_as_in_transformers(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs, tokens = transformers.AutoModel.from_pretrained(REFERENCES / name), list(range(3, 50))
    expected = theirs.float()(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    out = tidar_jax.forward(tidar_jax.load(REFERENCES / name), tokens, range(len(expected)))
    for layer, states in enumerate(expected):
        np.testing.assert_allclose(out.hidden_states[layer], states[0].detach(), atol=1e-3)


@pytest.mark.thorough
def test_the_experiment_of_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/research.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert (tmp_path / "agreement.png").stat().st_size and np.abs(names["new"] - names["old"]).any()

    baseline, with_term = (run.metrics[30:] for run in names["runs"].values())
    assert with_term[0]["loss"] == pytest.approx(baseline[0]["loss"] + with_term[0]["l1"])
    assert with_term[-1]["diffusion"] != baseline[-1]["diffusion"]  # it has a gradient
    rates = [row["learning_rate"] for row in with_term]
    assert rates[2:25] == pytest.approx([3e-3] * 23) and rates[-1] < 1e-3

    assert main(["train", "--config", "runs/l1/config.yaml", "--run-dir", "runs/l1"]) != 0
    assert "custom loss term l1" in capsys.readouterr().err
    exported = tidar_jax.load(tidar_jax.export("runs/l1", "exported"))
    logits = [tidar_jax.forward(model, "One day").logits for model in (exported, names["model"])]
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize(
    ("name", "function", "cause"),
    [
        ("loss", lambda p, q, targets: q[..., 0], "'loss' is in use"),
        pytest.param("mine", lambda p, q, t: q.sum(), "for each mask", marks=pytest.mark.thorough),
    ],
)
def test_a_wrong_loss_term_is_refused(name, function, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        tidar_jax.train(
            "smoke", run_dir=tmp_path, overrides={"stages.ar.steps": 0}, losses={name: function}
        )
