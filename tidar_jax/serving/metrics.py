"""What `/metrics` reports."""

import functools
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
KINDS: tuple[Any, ...] = (Counter, Gauge, functools.partial(Histogram, buckets=SECONDS))


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter, gauge, histogram = (
            functools.partial(kind, namespace="tidar", registry=self.registry) for kind in KINDS
        )
        self.replies = counter("replies", "Replies, by how they ended", ["outcome"])
        self.refused = counter("refused", "Requests refused, by HTTP status", ["status"])
        self.prefilled = counter("prefilled_tokens", "Prompt tokens prefilled")
        self.reused = counter("reused_tokens", "Prompt tokens whose pages were shared")
        self.preempted = counter("preempted", "Times that a reply was preempted")
        self.pool = gauge("pool_in_use", "The share of the pool's pages that replies hold")
        self.generated = counter("generated_tokens", "Tokens of completed replies")
        self.steps = counter("steps", "Steps of completed replies, after their prefill")
        self.rows = gauge("rows_in_use", "Rows that replies hold")
        self.queued = gauge("queued", "Replies that wait for a row, or are in their prefill")
        self.first_token = histogram("first_token_seconds", "From arrival to the first token")
        self.reply_time = histogram("reply_seconds", "From arrival to the last token")
