import msgspec
from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.audit.chain import Head, Verification, chained
from dsh_egress.model.record import Record


def log_of(count):
    lines, head = [], Head()
    for number in range(count):
        line, head = chained(msgspec.json.encode(Record(time="t", verdict="allow", port=number)), head)
        lines.append(line.rstrip())
    return lines


LOG = log_of(8)
OLD = b'{"version":1,"time":"t","verdict":"allow"}'


def problems(lines):
    return list(Verification().problems(("log", number, line) for number, line in enumerate(lines, 1)))


def test_whole_log_has_no_problem_with_old_and_torn_lines_in_it():
    assert problems([OLD, *LOG[:3], LOG[3][:40], *LOG[3:]]) == []
    assert msgspec.json.decode(LOG[1], type=Record).previous == msgspec.json.decode(LOG[0], type=Record).digest


@given(st.integers(0, 7), st.integers(0, len(LOG[0]) - 2), st.integers(32, 126))
def test_any_changed_byte_is_found(number, at, byte):
    changed = LOG[number][:at] + bytes([byte]) + LOG[number][at + 1 :]
    found = Verification()
    told = list(found.problems(("log", 1, line) for line in [*LOG[:number], changed, *LOG[number + 1 :]]))
    assert bool(told or found.first != 1) == (changed != LOG[number])


@given(st.permutations(LOG))
def test_any_other_order_is_found(lines):
    assert bool(problems(lines)) == (lines != LOG)


@given(st.integers(1, 6))
def test_removed_or_added_record_is_found_at_its_line(number):
    assert problems(LOG[:number] + LOG[number + 1 :])[0].startswith(f"log:{number + 1}:")
    assert problems([*LOG[:number], OLD, *LOG[number:]])[0].startswith(f"log:{number + 1}:")
