"""What `run` says at exit: what was refused and what was removed."""

import shlex
from collections import Counter
from collections.abc import Container

from dsh_egress.model.record import Record
from dsh_egress.model.verdict import Reason

_KINDS = 500
_LINES = 8


class Summary:
    def __init__(self) -> None:
        self._verdicts: Counter[str] = Counter()
        self._stopped: Counter[tuple[str, str, str]] = Counter()
        self._removed: Counter[str] = Counter()
        self._unfilled: Counter[tuple[str, str]] = Counter()

        self.has_refused_work = False
        """Anything but telemetry."""

    def add(self, record: Record) -> None:
        self.has_refused_work |= record.verdict == "deny" and record.reason != Reason.TELEMETRY
        self._verdicts[record.verdict] += 1
        for name in record.removed:
            if name in self._removed or len(self._removed) < _KINDS:
                self._removed[name] += 1
        for name in record.unfilled:
            if len(self._unfilled) < _KINDS:
                self._unfilled[name, record.destination] += 1
        if record.reason:
            word = {"deny": "refused", "allow": "would refuse"}.get(record.verdict, "failed")
            advice = f"\n      to allow it: {record.remedy}" if record.remedy else ""
            key = word, f"{record.destination} ({record.reason}): {record.message}{advice}", record.remedy or ""
            if key in self._stopped or len(self._stopped) < _KINDS:
                self._stopped[key] += 1

    def text(self, followed: Container[str] = ()) -> str:
        """Empty when there is nothing to tell. `followed` are the remedies that are no longer needed."""
        stopped = {(word, text): n for (word, text, remedy), n in self._stopped.items() if remedy not in followed}
        if not (stopped or self._removed or self._unfilled):
            return ""
        counts = self._verdicts
        failed = f", {counts['error']} failed" if counts["error"] else ""
        lines = [f"{counts['allow']} allowed, {counts['deny']} refused{failed}"]
        worst_first = sorted(stopped.items(), key=lambda item: ("(secret_detected)" not in item[0][1], -item[1]))
        lines += [f"  {word} {count}x {text}" for (word, text), count in worst_first[:_LINES]]
        if len(stopped) > _LINES:
            lines.append("  and more: see dsh-egress log --denied")
        for (name, destination), count in self._unfilled.most_common(_LINES):
            lines.append(f"  sent {count}x {destination} a placeholder, not the real {name}")
            lines.append(
                "      if it belongs there, in a header: "
                + shlex.join(["dsh-egress", "allow", destination, "--secret", name])
            )
        if self._removed:
            lines.append("  removed " + ", ".join(f"{name} ({n}x)" for name, n in self._removed.most_common(20)))
        return "\n".join(lines)
