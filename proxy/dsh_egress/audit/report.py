"""One self-contained HTML page from an audit log, in flat memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from dsh_egress.messages import printable
from dsh_egress.model.record import Record

_KEYS = 20_000  # of each table; beyond that, new ones are counted together
_BARS = 96
_STEPS = (1, 5, 15, 60, 180, 720, *(1440 * days for days in (1, 7, 28, 364, 36400)))  # minutes, each dividing the next
OTHERS = "(others)"
STYLE = Path(__file__).with_name("shared.css")


@dataclass(slots=True)
class Traffic:
    requests: int = 0
    refused: int = 0
    bytes_out: int = 0
    bytes_in: int = 0


@dataclass(slots=True)
class Stop:
    example: Record
    count: int = 0


@dataclass
class Tally:
    verdicts: Counter[str] = field(default_factory=Counter)
    destinations: dict[str, Traffic] = field(default_factory=dict)
    stops: dict[tuple[str, str, str], Stop] = field(default_factory=dict)
    removed: Counter[str] = field(default_factory=Counter)
    policies: Counter[str] = field(default_factory=Counter)
    timeline: Counter[tuple[int, bool]] = field(default_factory=Counter)
    step: int = 1
    first: str = ""
    last: str = ""

    def add(self, record: Record) -> None:
        if not record.is_request:
            return
        refused = record.verdict == "deny"
        self.verdicts[record.verdict if record.verdict in ("allow", "deny") else "error"] += 1
        name = record.destination
        if name not in self.destinations:
            name = name if len(self.destinations) < _KEYS else OTHERS
            self.destinations.setdefault(name, Traffic())
        traffic = self.destinations[name]
        traffic.requests += 1
        traffic.refused += refused
        traffic.bytes_out += record.bytes_out
        traffic.bytes_in += record.bytes_in
        if record.reason:
            key = record.verdict, record.reason, name
            if key not in self.stops:
                key = key if len(self.stops) < _KEYS else (record.verdict, record.reason, OTHERS)
                self.stops.setdefault(key, Stop(record))
            self.stops[key].count += 1
        for removed in record.removed:
            self.removed[removed if removed in self.removed or len(self.removed) < _KEYS else OTHERS] += 1
        if record.policy and len(self.policies) < _KEYS:
            self.policies[record.policy] += 1
        if (minute := _minute(record.time[:16])) is not None:
            self.first, self.last = min(self.first or record.time, record.time), max(self.last, record.time)
            self.timeline[minute - minute % self.step, refused] += 1
            if len(self.timeline) > _KEYS:
                self._coarsen()

    def bars(self) -> list[tuple[str, int, int]]:
        """Start, passed and refused, for equal periods from the first record to the last."""
        if not self.timeline:
            return []
        while (max(self.timeline)[0] - min(self.timeline)[0]) // self.step >= _BARS and self.step < _STEPS[-1]:
            self._coarsen()
        starts = range(min(self.timeline)[0], max(self.timeline)[0] + 1, self.step)
        return [
            (
                f"{datetime.fromtimestamp(at * 60, UTC):%Y-%m-%d %H:%M}",
                self.timeline[at, False],
                self.timeline[at, True],
            )
            for at in starts
        ]

    def _coarsen(self) -> None:
        self.step = next((step for step in _STEPS if step > self.step), self.step)
        old, self.timeline = self.timeline, Counter()
        for (minute, refused), count in old.items():
            self.timeline[minute - minute % self.step, refused] += count


@lru_cache(maxsize=256)
def _minute(text: str) -> int | None:
    try:
        return max(0, int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()) // 60)
    except ValueError:
        return None


def render(records: Iterable[Record]) -> str:
    tally = Tally()
    for record in records:
        tally.add(record)
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["number"] = "{:,}".format
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    destinations, bars = list(tally.destinations.items()), tally.bars()
    stops = sorted(tally.stops.items(), key=lambda item: (item[0][1] != "secret_detected", -item[1].count))
    reasons: Counter[str] = Counter()
    for (verdict, reason, _), stop in stops:
        if verdict == "deny":
            reasons[reason] += stop.count
    return template.render(
        style=Markup(STYLE.read_text("utf-8")),
        tally=tally,
        bars=bars,
        peak=max((passed + refused for _, passed, refused in bars), default=0),
        by_requests=sorted(destinations, key=lambda item: -item[1].requests),
        by_bytes=sorted(destinations, key=lambda item: -(item[1].bytes_out + item[1].bytes_in)),
        bytes_out=sum(traffic.bytes_out for _, traffic in destinations),
        bytes_in=sum(traffic.bytes_in for _, traffic in destinations),
        reasons=(+reasons).most_common(),
        stops={
            word: [(key[1], key[2], stop) for key, stop in stops if key[0] == word]
            for word in ("deny", "allow", "error")
        },
    )
