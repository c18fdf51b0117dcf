"""`train`, `teach`, `evaluate` and `export`, which the commands of those names call.

Each imports its libraries when it is called, so that `import tidar_jax` stays quick.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tidar_jax import buckets, files
from tidar_jax.engine.loading.model import Model
from tidar_jax.errors import UsageError

if TYPE_CHECKING:
    from tidar_jax.training.teach.teaching_run import Outcome

MAX_MINUTES = 100_000


@dataclass(frozen=True)
class Run:
    folder: Path
    """What `load` takes. For a run in a bucket, this is its local copy."""

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`: one for each logged step."""
        from tidar_jax.training.run_folder.folder import METRICS

        return files.read_log(self.folder / METRICS)


def train(
    config: str | Path,
    *,
    run_dir: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    losses: Mapping[str, Callable[..., Any]] | None = None,
    prepare_only: bool = False,
) -> Run:
    """Trains to the end of the config's last stage. The same call resumes, or returns at once.

    Args:
        config: A YAML file, or a shipped config's name.
        run_dir: By default the config's name under `runs/`.
        overrides: Config keys, which may be dotted: `{"stages.ar.steps": 100}`.
        losses: Loss terms of your own, by name. Each takes the AR side's logits, the masks' logits
            and the target tokens, and returns a loss for each mask. A stage's `loss.custom` gives
            its weight. If no stage does, it is 1 in every stage that trains masks.
        prepare_only: Prepares the data, and stops.
    """
    from tidar_jax.training import train as training
    from tidar_jax.training.config.custom_losses import with_custom_losses
    from tidar_jax.training.config.loading import read_config
    from tidar_jax.training.run_folder.folder import has_old_defaults, working_folder

    folder = working_folder(config, run_dir)
    values = {key: str(v) if isinstance(v, Path) else v for key, v in (overrides or {}).items()}
    settings = read_config(config, values, has_old_defaults(folder))
    training.train(with_custom_losses(settings, losses or {}), folder, prepare_only=prepare_only)
    return Run(folder)


def teach(
    source: str | Path,
    *,
    minutes: float = 10.0,
    prompts: str | Path | None = None,
    answers: str | Path | None = None,
    kind: str | None = None,
) -> "Outcome":
    """Trains a drafter for a model and, if it is better than the last, stores it for `load`.

    Args:
        prompts: A file of prompts like the ones that you will use.
        answers: Replies to learn from, such as a file of `tidar serve --record`, in place of
            generating any.
        kind: "pointer", "adapters" or "dspark". By default it is that of the model's drafter, if it
            has one.
    """
    if not 0 < minutes <= MAX_MINUTES:
        raise UsageError(f"minutes must be above 0, and at most {MAX_MINUTES:,}")
    if prompts and answers:
        raise UsageError("give either prompts or answers; a later run can add the other")
    began = time.monotonic()
    from tidar_jax.training.teach import teaching_run

    data = teaching_run.GivenFiles(*(str(path) if path else None for path in (prompts, answers)))
    return teaching_run.teach(str(source), float(minutes), data, kind, began)


def evaluate(model: Model, data: str | Path, **options: Any) -> dict[str, Any]:
    """Measures perplexity and tokens per step on a file, a folder, `hf:NAME` or `tfds:NAME`.

    The options are the flags of `tidar eval`, and the result is what its `--json` writes.
    """
    from tidar_jax.training.evaluation.given_data import GivenData

    return GivenData.read(str(data), options).evaluate(model)


def export(
    source: str | Path, out: str | Path, *, quantize: str | None = None, draft_model: bool = False
) -> Path | str:
    """Writes a Hugging Face folder or, with `quantize` or for a `.gguf` name, a GGUF file.

    With `draft_model`, it writes only the model's DSpark drafter: as a folder for vLLM and SGLang,
    or as a GGUF file for llama.cpp.

    Returns the path that it wrote or, in a bucket, the URL.
    """
    from tidar_jax.checkpoints import export as exporting

    written = exporting.export(source, out := Path(out).expanduser(), quantize, draft_model)
    if buckets.is_url(out):
        return buckets.display_path(written)
    return out / written.relative_to(out.resolve())
