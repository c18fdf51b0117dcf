"""The text that a model is evaluated on: rows for its AR loss, and prompts to decode from."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tidar_jax.data import cache, sources
from tidar_jax.data.encoding import encode, undated
from tidar_jax.data.packing import Row, pack
from tidar_jax.data.sources import Document, Source
from tidar_jax.engine import requests
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.training.config import EvalSection, TrainConfig

log = logging.getLogger(__name__)


class HeldOut(NamedTuple):
    rows: list[Row]
    prompts: list[list[int]]


def for_training(
    config: TrainConfig, tokenizer: Tokenizer | None, backbone: BackboneConfig
) -> HeldOut | None:
    """`data.valid`, or what `data.held_out` keeps from training; None if there is neither."""
    data, first = config.data, config.timeline()[0].data
    if not config.evaluates:
        return None

    def read(source: Source) -> Iterator[Document]:
        documents = sources.read_documents(source)
        if config.recipe == "drafter":
            documents = (prompt._replace(key="prompt") for prompt in sources.read_prompts(source))
        return documents if data.valid else sources.held_out(documents, data.held_out)

    mixture, count = data.valid or first.train or (), config.eval.documents
    facts = [
        "held out",
        config.recipe,
        not data.valid and data.held_out,
        sources.shares(mixture, count),
    ]
    kept = cache.remembered(mixture, facts, lambda: take(mixture, read, count))
    documents = [Document(*document) for document in kept]
    if not documents:
        log.warning(
            "The data has under ten documents, so none is held out and nothing is evaluated; "
            "data.valid names other text for that"
        )
        return None
    return prepare(documents, tokenizer, backbone, config.eval, first.seq_len)


def take(
    mixture: Sequence[Source], read: Callable[[Source], Iterator[Document]], count: int
) -> list[Document]:
    """The first documents of each source, by weight, and interleaved in that proportion."""
    placed = [
        (number / share, document)
        for source, share in zip(mixture, sources.shares(mixture, count), strict=True)
        for number, document in enumerate(itertools.islice(read(source), share))
    ]
    return [document for _, document in sorted(placed, key=lambda pair: pair[0])]


def prepare(
    documents: list[Document],
    tokenizer: Tokenizer | None,
    backbone: BackboneConfig,
    settings: EvalSection,
    seq_len: int,
) -> HeldOut:
    """A document with the key "prompt" is decoded from whole, and has no loss."""
    rows: list[Row] = []
    if texts := [document for document in documents if document.key != "prompt"]:
        if tokenizer is None:
            raise UsageError("this model has no tokenizer.json to read the data with")
        encoded = encode(texts, tokenizer, list(backbone.end_tokens[:1]))
        rows = list(pack(encoded, seq_len, whole=True))

    prompts: list[list[int]] = []
    too_long, longest = 0, min(seq_len, backbone.context_len - 2)
    for where, key, content in documents:
        if len(prompts) == settings.prompts:
            break
        if tokenizer and key != "prompt" and isinstance(content, str):
            content = tokenizer.encode(content)[: settings.prompt_len]
        try:
            prompt = requests.encode(
                sources.before_reply(content), undated(tokenizer), backbone, longest
            )
            prompts.append(prompt.tolist())
        except requests.PromptTooLongError:
            too_long += 1
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
    if too_long:
        log.warning("Evaluation skips %d prompts of more than %d tokens", too_long, longest)
    return HeldOut(rows, prompts)
