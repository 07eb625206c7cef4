"""Prometheus metrics. Labels come from fixed sets, so they fit one shared table with a row for each worker."""

import mmap
import time
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from dsh_egress.model.record import Record
from dsh_egress.model.verdict import FAILURES, RULE_REASONS, Reason

_DECISIONS = [
    ("allow", "none"),
    *(("allow", reason) for reason in sorted(RULE_REASONS)),
    *(("error" if reason in FAILURES else "deny", reason) for reason in Reason),
]
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300, float("inf"))
_KEYS: list[object] = [
    *_DECISIONS,
    *_BUCKETS,
    "seconds",
    "out",
    "in",
    "connections",
    "revision",
    "confirmed",
    "expires",
    "rejected",
    "ca_expires",
    "backlog",
]
_COLUMN = {key: column for column, key in enumerate(_KEYS)}


class Metrics:
    def __init__(self, workers: int = 1) -> None:
        """Made before the workers are forked."""
        self._cells = memoryview(mmap.mmap(-1, 8 * len(_KEYS) * workers)).cast("d")
        self.become_worker(0)

    def become_worker(self, number: int) -> None:
        """A replacement takes over the row of the worker that died, so counters never fall."""
        self._row = self._cells[number * len(_KEYS) : (number + 1) * len(_KEYS)]
        self.set_connections(0)

    def add(self, record: Record) -> None:
        row, seconds = self._row, record.duration_ms / 1000
        row[_COLUMN[record.verdict, record.reason or "none"]] += 1
        row[_COLUMN[_BUCKETS[bisect_left(_BUCKETS, seconds)]]] += 1
        row[_COLUMN["seconds"]] += seconds
        row[_COLUMN["out"]] += record.bytes_out
        row[_COLUMN["in"]] += record.bytes_in

    def set_connections(self, count: int) -> None:
        self._row[_COLUMN["connections"]] = count

    def set_gauges(self, **values: float) -> None:
        for key, value in values.items():
            self._row[_COLUMN[key]] = value

    def _column(self, key: object) -> list[float]:
        return list(self._cells[_COLUMN[key] :: len(_KEYS)])

    def render(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        decisions = CounterMetricFamily("dsh_egress_decisions", "Requests and tunnels.", labels=["verdict", "reason"])
        for key in _DECISIONS:
            decisions.add_metric(key, sum(self._column(key)))
        yield decisions
        moved = CounterMetricFamily(
            "dsh_egress_bytes", "Requests to origins, and bodies from them.", labels=["direction"]
        )
        for direction in ("out", "in"):
            moved.add_metric([direction], sum(self._column(direction)))
        yield moved
        counts = accumulate(sum(self._column(bound)) for bound in _BUCKETS)
        buckets = [(str(float(bound)).replace("inf", "+Inf"), n) for bound, n in zip(_BUCKETS, counts, strict=True)]
        yield HistogramMetricFamily(
            "dsh_egress_request_duration_seconds", "Request to last byte.", buckets, sum(self._column("seconds"))
        )
        confirmed = min(filter(None, self._column("confirmed")), default=time.time())
        gauges = {
            "open_connections": ("Client connections.", sum(self._column("connections"))),
            "policy_revision": ("The lowest among the workers; 0 if none.", min(self._column("revision"))),
            "policy_age_seconds": ("Since it was loaded, or its server vouched for it.", time.time() - confirmed),
            "policy_expiry_timestamp_seconds": ("0 if it does not expire.", min(self._column("expires"))),
            "policy_rejected": (
                "1 while the newest version of a policy is not in force.",
                max(self._column("rejected")),
            ),
            "ca_expiry_timestamp_seconds": ("When the proxy will stop.", max(self._column("ca_expires"))),
            "sink_backlog_bytes": ("Of the log, for the sink that is furthest behind.", max(self._column("backlog"))),
        }
        for name, (description, value) in gauges.items():
            yield GaugeMetricFamily(f"dsh_egress_{name}", description, value)
