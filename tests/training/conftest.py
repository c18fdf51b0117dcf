import itertools

import pytest

from tidar_jax.training.teach import prompts, timed_generation


@pytest.fixture
def few_examples(monkeypatch):
    """A run then ends long before its deadline, so the result does not depend on timing."""
    generate = timed_generation.generate
    monkeypatch.setattr(prompts, "MAX_HELD_OUT", 8)
    monkeypatch.setattr(
        timed_generation,
        "generate",
        lambda m, asked, *rest: generate(m, itertools.islice(asked, 24), *rest),
    )
