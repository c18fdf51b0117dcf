"""The text that a model is evaluated on: rows for its AR loss, and prompts to decode from."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tidar_jax.data import cache, sources
from tidar_jax.data.documents import Document, as_prompt
from tidar_jax.data.encoding import encode
from tidar_jax.data.packing import Row, fitted, pack
from tidar_jax.data.read_stats import ReadStats, describe_left_out
from tidar_jax.data.sources import Source
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.training.config.schema import EvalSection, TrainConfig
from tidar_jax.training.distillation.prompts import tokens_of

log = logging.getLogger(__name__)


class HeldOut(NamedTuple):
    rows: list[Row]
    prompts: list[list[int]]


def for_training(
    config: TrainConfig, tokenizer: Tokenizer | None, backbone: BackboneConfig
) -> HeldOut | None:
    """Reads `data.valid`, or else the documents of `data.held_out`. Returns None without either."""
    data, first = config.data, config.timeline()[0].data
    if not config.evaluates:
        return None

    def read(source: Source) -> Iterator[Document]:
        reader = sources.read_prompts if config.recipe == "drafter" else sources.read_documents
        documents = reader(source)
        return documents if data.valid else sources.held_out(documents, data.held_out)

    mixture, count = data.valid or first.train or (), config.eval.documents
    cache_key = [
        "held out",
        config.recipe,
        not data.valid and data.held_out,
        sources.shares(mixture, count),
    ]
    kept = cache.memoized(mixture, cache_key, lambda: take(mixture, read, count))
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
    """A document with the key "prompt" is used whole as a prompt, and adds nothing to the loss."""
    rows: list[Row] = []
    if texts := [document for document in documents if document.key != "prompt"]:
        if tokenizer is None:
            raise UsageError("this model has no tokenizer.json to read the data with")
        stats = ReadStats()
        encoded = encode(texts, tokenizer, list(backbone.end_tokens[:1]), stats)
        rows = list(pack(fitted(encoded, seq_len, stats), seq_len, whole=True))
        if stats.left_out or stats.cut_short:
            notice = "The AR loss has %s, and %d that lose their end at %d tokens"
            log.warning(notice, describe_left_out(stats.left_out), stats.cut_short, seq_len)

    prompts: list[list[int]] = []
    too_long, longest = 0, min(seq_len, backbone.context_len - 2)
    for document in documents:
        if len(prompts) == settings.prompts:
            break
        is_text = isinstance(document.content, str) and not document.prompt
        if tokenizer and is_text and document.key != "prompt":
            opening = tokenizer.encode(document.content)[: settings.prompt_len]
            document = document._replace(content=opening)
        if document.key != "prompt":
            document = as_prompt(document)
        if prompt := tokens_of(document, tokenizer, backbone, longest):
            prompts.append(prompt)
        else:
            too_long += 1
    if too_long:
        log.warning("Evaluation skips %d prompts of more than %d tokens", too_long, longest)
    return HeldOut(rows, prompts)
