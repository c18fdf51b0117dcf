"""`--show-data`: prints the first rows of each source as training would get them."""

import itertools
from collections.abc import Iterator

from tidar_jax.checkpoints.sources import read_model
from tidar_jax.data import prepared, showing
from tidar_jax.data.encoding import for_chat
from tidar_jax.data.packing import pack
from tidar_jax.data.read_stats import ReadStats, describe_left_out
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.generation import Example
from tidar_jax.training.distillation.given_examples import read_examples
from tidar_jax.training.distillation.prompts import read_prompt_file
from tidar_jax.training.distillation.states import ExampleRows
from tidar_jax.training.recipes import joint
from tidar_jax.training.train import check_data

ROWS, DOCUMENTS_PER_ROW = 3, 4


def preview(config: TrainConfig) -> Iterator[str]:
    """Yields the paragraphs to print."""
    check_data(config)
    yield showing.LEGEND
    preview_recipe = _preview_drafter if config.recipe == "drafter" else _preview_joint
    yield from preview_recipe(config)


def _preview_joint(config: TrainConfig) -> Iterator[str]:
    start = joint.starting_model(config)
    tokenizer, end = for_chat(start.tokenizer), list(start.module.config.end_tokens[:1])
    for data in dict.fromkeys(phase.data for phase in config.timeline()):
        for source in data.train or ():
            limits = prepared.RowLimits(data.seq_len, held_out=data.held_out)
            stats = ReadStats()
            rows = pack(prepared.encoded(source, tokenizer, end, limits, stats), data.seq_len)
            for number, row in enumerate(itertools.islice(rows, ROWS), 1):
                texts = list(showing.documents_in(row, tokenizer))
                for at, text in enumerate(texts[:DOCUMENTS_PER_ROW], 1):
                    yield f"# {source.source}: row {number}, document {at} of {len(texts)}\n{text}"
            yield (
                f"# Read so far: {describe_left_out(stats.left_out)}, and {stats.cut_short} "
                "cut short"
            )


def _preview_drafter(config: TrainConfig) -> Iterator[str]:
    model = read_model(str(config.model.pretrained))
    preview_config = config.model_copy(
        update={"answers": config.answers.model_copy(update={"count": ROWS})}
    )
    if config.answers.given:
        answers, placeholder = read_examples(model, preview_config), ""
    elif prompts := read_prompt_file(model, preview_config):
        answers = [Example.of(prompt, []) for prompt in prompts]
        placeholder = f"{showing.OPEN}the answer that the model will write{showing.CLOSE}"
    else:
        yield "There is no data.train, so the model will write its own prompts, and answer them."
        return
    rows = ExampleRows(answers, config.data.seq_len)
    for index in range(len(rows)):
        [text] = showing.documents_in(rows[index], model.tokenizer)
        yield f"# Row {index + 1}\n{text}{placeholder}"
