"""Evaluates a loaded model on data that the user names."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from tidar_jax.data import readers, sources
from tidar_jax.data.documents import DOCUMENT_KEYS
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.errors import UsageError, validated
from tidar_jax.training.config.schema import EvalSection
from tidar_jax.training.evaluation import held_out, scoring

log = logging.getLogger(__name__)
SOURCE_KEYS = ("subset", "split", "column")
DEFAULT_SEQ_LEN = 1024


class _Settings(EvalSection):
    seq_len: PositiveInt | None = None


@dataclass(frozen=True)
class GivenData:
    """It is read before the model is needed, so that a mistake in it is reported at once."""

    documents: list[Any]
    settings: _Settings
    draft_len: int | None

    @classmethod
    def read(cls, data: str, options: Mapping[str, Any]) -> "GivenData":
        rest = dict(options)
        draft_len = validated(DecodeOptions, {"draft_len": rest.pop("draft_len", None)}).draft_len
        of_source = {key: rest.pop(key) for key in SOURCE_KEYS if key in rest}
        settings, keys = validated(_Settings, rest), (*DOCUMENT_KEYS, "prompt")
        source = validated(sources.Source, {"source": data} | of_source)
        readers.warn_of_skipped_files(source.source)
        documents = held_out.take(
            [source], lambda s: sources.read_documents(s, keys), settings.documents
        )
        if len(documents) == settings.documents:
            log.info("Only the first %d documents are read; --documents sets that", len(documents))
        return cls(documents, settings, draft_len)

    def evaluate(self, model: Model) -> dict[str, Any]:
        backbone, settings = model.params.config, self.settings
        seq_len = settings.seq_len or min(DEFAULT_SEQ_LEN, backbone.context_len)
        if seq_len > backbone.context_len:
            raise UsageError(
                f"--seq-len {seq_len} exceeds the model's context of {backbone.context_len}"
            )
        text = held_out.prepare(self.documents, model.tokenizer, backbone, settings, seq_len)
        result = scoring.evaluate(model.params, text, settings, self.draft_len)
        return {"documents": len(self.documents)} | result
