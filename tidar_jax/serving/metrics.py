"""What `/metrics` reports."""

import functools
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tidar_jax.engine.draft_counts import by_source
from tidar_jax.engine.reply import Completion

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
KINDS: tuple[Any, ...] = (Counter, Gauge, functools.partial(Histogram, buckets=SECONDS))


class Occupancy(NamedTuple):
    """One replica's share of the gauges, after its latest step."""

    rows: int = 0
    queued: int = 0
    pool: float = 0.0


class Metrics:
    """A metric covers all the replicas, unless it has the label `replica`."""

    def __init__(self, replicas: int) -> None:
        self.occupancy = [Occupancy()] * replicas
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
        self.generated = counter("generated_tokens", "Tokens of completed replies")
        self.steps = counter("steps", "Steps of completed replies, after their prefill")
        self.drafted = counter("drafted_tokens", "Drafts of completed replies", ["source"])
        self.accepted = counter("accepted_tokens", "Drafts that those replies kept", ["source"])
        for source in by_source():  # so that each reports 0 before its first draft
            self.drafted.labels(source)
            self.accepted.labels(source)
        self.recorded = counter("recorded", "Replies for --record: written or lost", ["outcome"])
        self.drafter_updates = counter(
            "drafter_updates", "Newly taught drafters: used or refused", ["outcome"]
        )
        self.first_token = histogram("first_token_seconds", "From arrival to the first token")
        self.reply_time = histogram("reply_seconds", "From arrival to the last token")
        gauge("pool_in_use", "The share of the pool's pages that replies hold").set_function(
            lambda: sum(one.pool for one in self.occupancy) / replicas
        )
        gauge("rows_in_use", "Rows that replies hold").set_function(
            lambda: sum(one.rows for one in self.occupancy)
        )
        gauge("queued", "Replies that wait for a row, or are in their prefill").set_function(
            lambda: sum(one.queued for one in self.occupancy)
        )
        self.replica_requests = counter("replica_requests", "Replies sent to each", ["replica"])
        rows = gauge("replica_rows_in_use", "Rows that replies hold on each", ["replica"])
        for index in range(replicas):
            self.replica_requests.labels(index)  # so that it reports 0 before its first request
            rows.labels(index).set_function(lambda index=index: self.occupancy[index].rows)

    def count_reply(self, done: Completion) -> None:
        self.replies.labels(done.finish_reason).inc()
        self.generated.inc(len(done.token_ids))
        self.steps.inc(done.steps)
        for source, drafted in done.drafted.items():
            self.drafted.labels(source).inc(drafted)
            self.accepted.labels(source).inc(done.accepted[source])
