"""How much each client has spent in the last hour. Workers share one ledger, so more of them is not more budget."""

import fcntl
import hashlib
import mmap
import tempfile
from pathlib import Path

_SLOTS = 16_384
_PERIOD_SECONDS = 300
_PERIODS = 13  # the current one and a whole hour before it
_KEY, _LAST_PERIOD, _TOTAL, _FIRST_SUM = range(4)
_CELLS = _FIRST_SUM + _PERIODS


def key_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) + 1


class Ledger:
    def __init__(self, shared_in: Path | None = None) -> None:
        """A shared one is made before the workers are forked, with a directory for its lock."""
        self._cells = memoryview(mmap.mmap(-1, _SLOTS * _CELLS * 8)).cast("q")
        self._lock = tempfile.TemporaryFile(dir=shared_in) if shared_in else None  # noqa: SIM115

    def spend(self, key: int, size: int, limit: int, now: float) -> bool:
        """All of it, or nothing."""
        if not self._lock:
            return self._spend(key, size, limit, now)
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        try:
            return self._spend(key, size, limit, now)
        finally:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)

    def spent(self, key: int, now: float) -> int:
        at = self._find(key, int(now // _PERIOD_SECONDS))
        return 0 if at is None else self._cells[at + _TOTAL]

    def _spend(self, key: int, size: int, limit: int, now: float) -> bool:
        cells, at = self._cells, self._find(key, int(now // _PERIOD_SECONDS))
        if at is None or cells[at + _TOTAL] + size > limit:
            return False
        cells[at + _TOTAL] += size
        cells[at + _FIRST_SUM + cells[at + _LAST_PERIOD] % _PERIODS] += size
        return True

    def _find(self, key: int, period: int) -> int | None:
        """The key's slot, brought up to this period. None if the ledger is full."""
        cells, free, at = self._cells, None, key % _SLOTS * _CELLS
        if cells[at + _KEY] == key and cells[at + _LAST_PERIOD] == period:
            return at
        for step in range(_SLOTS):
            at = (key + step) % _SLOTS * _CELLS
            if cells[at + _KEY] == key:
                break
            if free is None and cells[at + _LAST_PERIOD] <= period - _PERIODS:
                free = at
            if not cells[at + _KEY]:
                break
        if cells[at + _KEY] != key:
            if free is None:
                return None
            at = free
            cells[at + _KEY] = key
        if (last := cells[at + _LAST_PERIOD]) < period:
            for passed in range(max(last, period - _PERIODS) + 1, period + 1):
                cells[at + _FIRST_SUM + passed % _PERIODS] = 0
            cells[at + _LAST_PERIOD], cells[at + _TOTAL] = period, sum(cells[at + _FIRST_SUM : at + _CELLS])
        return at
