"""The latest records of the audit log, kept in memory to be filtered."""

import itertools
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import msgspec

from dsh_egress.audit.reader import Reader
from dsh_egress.audit.report import Tally
from dsh_egress.messages import UserError, explain, plain_ascii
from dsh_egress.model.record import Record

KEPT = 200_000
_KEPT_RUNS = 200


class Feed:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._records: deque[tuple[str, Record]] = deque(maxlen=KEPT)
        self._all, self._by_run = Tally(), dict[str, Tally]()
        self.count = 0
        self.problem = ""

    def start(self) -> None:
        threading.Thread(target=self._read, daemon=True).start()

    def find(self, words: str, verdict: str, run: str, limit: int) -> dict[str, Any]:
        """The newest first, with the figures of that run or of all."""
        with self._lock:
            entries, tally = list(self._records), self._by_run.get(run, Tally()) if run else self._all
            figures = {
                "verdicts": dict(tally.verdicts),
                "removed": [(plain_ascii(name), n) for name, n in tally.removed.most_common(12)],
            }
            runs = [_run_as_json(name, one) for name, one in sorted(self._by_run.items(), reverse=True)]
        for word in words.lower().split():
            entries = [entry for entry in entries if word in entry[0]]
        wanted = (
            record
            for _, record in reversed(entries)
            if (not run or record.run == run)
            and (not verdict or verdict == record.verdict or (verdict == "ask" and record.approval))
        )
        found = list(itertools.islice(wanted, limit + 1))
        return figures | {"records": list(map(_as_json, found[:limit])), "has_more": len(found) > limit, "runs": runs}

    def _read(self) -> None:
        while not self._path.exists():
            time.sleep(0.1)
        try:
            for record in Reader(self._path).records(follow=True):
                self._add(record)
        except (UserError, OSError) as error:
            self.problem = explain(error)

    def _add(self, record: Record) -> None:
        text = f"{record.method} {record.destination}{record.path or ''} {record.reason or ''} {record.status or ''}"
        with self._lock:
            self._records.append((text.lower(), record))
            self._all.add(record)
            if record.run:
                if record.run not in self._by_run and len(self._by_run) >= _KEPT_RUNS:
                    del self._by_run[min(self._by_run)]
                (self._by_run.get(record.run) or self._by_run.setdefault(record.run, Tally())).add(record)
            self.count += 1


def _as_json(record: Record) -> dict[str, Any]:
    fields = msgspec.structs.asdict(record) | {"destination": record.destination}
    fields["removed"] = ", ".join(record.removed)
    return {name: plain_ascii(value) if isinstance(value, str) else value for name, value in fields.items()}


def _run_as_json(name: str, tally: Tally) -> dict[str, Any]:
    return {"run": name, "first": tally.first, "requests": tally.verdicts.total(), "refused": tally.verdicts["deny"]}
