"""A new kind of drafter, defined in this one file, trains, is saved, and drafts in the engine."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import tidar_jax
from tests.support import losses, story_prompts
from tidar_jax.checkpoints.drafters import drafter_file
from tidar_jax.errors import UsageError
from tidar_jax.extend import (
    BlockSource,
    Drafter,
    WeightSpec,
    fan_in_normal,
    project,
    rms_norm,
    take,
)
from tidar_jax.model.drafter import KINDS


@dataclass(frozen=True, kw_only=True)
class Heads(Drafter):
    """Like Hydra's heads: an MLP drafts from the last layer's output and the previous token. It has
    no masks, and runs none of the backbone's layers."""

    kind = "heads"
    slots: int
    hidden_width: int

    def weight_specs(self, backbone):
        width, hidden, zeros = backbone.width, self.hidden_width, nn.initializers.zeros
        return {
            "by_slot": WeightSpec((self.slots * width, width), (None, None), init=fan_in_normal),
            "mlp": {
                "up": WeightSpec((hidden, 2 * width), (None, None), init=fan_in_normal),
                "down": WeightSpec((width, hidden), (None, None), init=zeros),
            },
        }

    def block(self, params, state):
        [block] = project(rms_norm(state, 1e-6), [params.weights["drafter"]["by_slot"]])
        return block.reshape(*state.shape[:-1], self.slots, -1)

    def draft_states(self, weights, backbone, state, previous):
        both = jnp.concatenate([state, rms_norm(previous, 1e-6)], axis=-1)
        [hidden] = project(both, [weights["mlp"]["up"]])
        return project(jax.nn.silu(hidden), [weights["mlp"]["down"]])[0]

    def propose(self, params, state, request):
        block = self.block(params, take(state.draft_states, request.chosen, 1)[:, 0])
        slots = jnp.minimum(jnp.arange(request.plan.masks(self)), self.slots - 1)
        return state, BlockSource(params, request.rows, block[:, slots])

    @classmethod
    def for_training(cls, backbone, settings):
        slots, width = settings.draft_len - 1, settings.head_width
        return cls(draft_len=1, entry_layer=backbone.layers, slots=slots, hidden_width=width)

    def loss(self, params, terms):
        last_outputs, final, _ = terms.backbone_states()
        origins = jnp.take_along_axis(last_outputs, terms.blocks.origin[..., None], axis=1)
        return terms.drafts(final, self.block(params, origins))


def train(kind, backbone, answers, folder):
    overrides = {
        "model.pretrained": backbone,
        "dtype": "float32",
        "drafter": {"kind": kind, "draft_len": 3, "layers": 1, "head_width": 64, "copy_match": 0},
        "data.seq_len": 80,
        "answers": {"given": str(answers), "max_new_tokens": 40},
        "stages.draft": {"steps": 200, "blocks": 8, "learning_rate": 1e-2, "warmup_steps": 20},
        "stages.draft.loss": {"slot_decay": 1, "greedy_temperature": 0.5},
    }
    return tidar_jax.train("drafter", run_dir=folder, overrides=overrides).folder


@pytest.mark.thorough
def test_a_new_kind_trains_is_saved_and_drafts_exactly(
    joint_run, drafter_run, joint_model, tmp_path, monkeypatch
):
    run = train("heads", joint_run, drafter_run / "answers.jsonl", tmp_path / "run")
    assert losses(run)[-1] < 0.5 * losses(run)[0]

    model, prompts = tidar_jax.load(run, dtype="float32"), story_prompts(joint_model, 4)
    layers = model.params.config.layers
    assert model.params.drafter == Heads(3, entry_layer=layers, slots=2, hidden_width=64)
    expected = tidar_jax.decode(joint_model, prompts, mode="ar", max_new_tokens=24)
    replies = tidar_jax.decode(model, prompts, draft_len=4, max_new_tokens=24)
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    # This drafter has no prompt lookup, so every accepted draft is one of its own.
    assert sum(len(r.token_ids) - 1 for r in replies) > 1.5 * sum(r.steps for r in replies)

    monkeypatch.delitem(KINDS, "heads")
    with pytest.raises(UsageError, match=r"'heads' is not one of .*import the file"):
        drafter_file.read(run)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("dflash", "cannot be trained"), ("joint", "needs recipe: joint"), ("none", "not one of")],
)
def test_a_kind_that_the_recipe_cannot_train_is_refused(
    kind, cause, joint_run, drafter_run, tmp_path
):
    with pytest.raises(UsageError, match=cause):
        train(kind, joint_run, drafter_run / "answers.jsonl", tmp_path / "run")
