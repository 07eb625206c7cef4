import resource
import signal

from dsh_egress.audit.file import AuditFile
from dsh_egress.audit.reader import Reader

LINE = b'{"time": "2027-01-01T00:00:00Z", "verdict": "allow", "port": %d}'


def ports(path):
    return [record.port for record in Reader(path).records()]


def test_two_writers_rotate_one_log_and_the_oldest_files_go(tmp_path):
    writers = [AuditFile(tmp_path / "log", 4000) for _ in range(2)]
    for number in range(300):
        writers[number % 2].append(LINE % number)
    kept = ports(tmp_path / "log")
    assert (kept, len(kept) > 75, len(list(tmp_path.iterdir()))) == (list(range(kept[0], 300)), True, 6)


def test_failed_write_makes_the_log_unwritable_and_the_record_waits(tmp_path):
    log, before = AuditFile(tmp_path / "log", None), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        log.append(LINE % 1)
        log.append(LINE % 2)
        writable = log.writable()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (writable, log.writable(), ports(tmp_path / "log")) == (False, True, [1, 2])


def test_deleted_log_is_made_again(tmp_path):
    log = AuditFile(tmp_path / "log", None)
    (tmp_path / "log").unlink()
    log.append(LINE % 1)
    assert ports(tmp_path / "log") == [1]
