import socket
import threading
import time

import pytest
import trustme

from dsh_egress.audit.chain import Verification
from dsh_egress.audit.delivery import Delivery
from dsh_egress.audit.file import AuditFile, rotated
from dsh_egress.audit.reader import Reader, numbered_lines
from dsh_egress.cli.auditing import _verify
from dsh_egress.config.network import Network
from dsh_egress.config.sinks import senders
from dsh_egress.messages import UserError
from tests.e2e.lab.origin import server_context
from tests.policies import policy_of

RECORD = b'{"version":1,"time":"t","verdict":"allow"}'


@pytest.fixture
def log(tmp_path):
    file = AuditFile(tmp_path / "audit.jsonl", 1024)
    for _ in range(60):
        file.append(RECORD)
    return file


def verifies(path, state_dir):
    return _verify(Reader(path).logs[0], state_dir)


def test_emptied_files_do_not_pass_for_rotation(log, tmp_path):
    assert verifies(log.path, tmp_path)
    rotated(log.path, 5).write_text("")
    assert not verifies(log.path, tmp_path)
    for number in range(5):
        rotated(log.path, number).write_text("")
    assert not verifies(log.path, tmp_path)


def test_extract_may_begin_anywhere(log, tmp_path):
    (extract := tmp_path / "extract.jsonl").write_bytes(rotated(log.path, 2).read_bytes())
    assert verifies(extract, tmp_path)


def test_rotation_while_verifying_is_no_fault(log):
    def lines():
        for line in numbered_lines(Reader(log.path).logs[0]):
            yield line
            if line[0].endswith(".5"):
                for _ in range(3):
                    log.append(RECORD)

    assert list(Verification().problems(lines())) == []


def test_empty_rotated_files_do_not_hold_up_a_sink(tmp_path):
    path, sent = tmp_path / "audit.jsonl", []
    for number in (1, 2):
        rotated(path, number).touch()
    file, delivery = AuditFile(path, None), Delivery("sink", sent.extend, path, tmp_path / "sinks")
    file.append(RECORD)
    delivery.stop()
    delivery.wait(time.monotonic() + 10)
    assert len(sent) == 1


def test_syslog_receiver_that_closes_first_has_not_taken_the_records():
    ca, has_ended = trustme.CA(), threading.Event()
    context = server_context(ca, "127.0.0.1")

    def close_first():
        with context.wrap_socket(listener.accept()[0], server_side=True) as tls:
            tls.shutdown(socket.SHUT_WR)
            has_ended.wait(10)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=close_first, daemon=True).start()
        policy = policy_of(f"audit: {{sinks: ['syslog+tls://127.0.0.1:{listener.getsockname()[1]}']}}")
        [send] = senders(policy, Network(None, (), 60, (ca.cert_pem.bytes(),), False)).values()
        with pytest.raises((UserError, OSError)):
            send([RECORD])
        has_ended.set()
