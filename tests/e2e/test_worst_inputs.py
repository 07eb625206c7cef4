"""The costliest inputs end in an answer, in bounded memory. The benchmark has their times."""

import subprocess

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.e2e.lab.origin import reads_body
from tests.e2e.lab.worst_inputs import MIB, POLICY, SECRET, WORST

FULL_SIZE = ("model request: 100 MiB of lone surrogates, gzipped", "model request: 49 MiB of top-level keys")


@pytest.fixture(scope="module")
def served(accounts):
    account = accounts()
    account.write("secrets", SECRET)
    account.policy("secrets: {files: [~/secrets]}" + POLICY)
    yield account.serve()
    account.close()


@pytest.mark.parametrize("name", WORST)
def test_input_is_answered_in_bounded_memory(served, origin, name):
    origin.routes["/sink"] = reads_body(lambda handler: handler.reply(b"%d" % sum(map(len, handler.pieces()))))
    assert not WORST[name](10 if name in FULL_SIZE else 1)(served) & {500, 502, 504}
    assert served.get("https://good.test/").status == 200
    assert served.memory() < 600
    assert "internal error" not in served.output and "Traceback" not in served.output


def test_hundreds_of_private_keys_take_tens_of_mib(root):
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    for number in range(300):
        root.write(f"keys/{number}", rsa.generate_private_key(65537, 1024).private_bytes(*pem))
    bare = root.serve()
    root.policy("allow: [good.test]\nsecrets: {files: [~/keys]}")
    proxy = root.serve()
    assert proxy.post("https://good.test/", (root.home / "keys/299").read_bytes()).reason == "secret_detected"
    assert proxy.memory() - bare.memory() < 60


def test_log_skips_a_line_of_a_gib_in_flat_memory(root):
    with root.write("long.jsonl", "").open("wb") as file:
        file.seek(1000 * MIB)
        file.write(b'\n{"time":"2027-01-01T00:00:00Z","verdict":"allow","method":"GET","host":"after.test"}\n')
    command = f"ulimit -d {200 << 10}; dsh-egress log --audit-log ~/long.jsonl"
    assert "after.test" in root.call("bash", "-c", command, stderr=subprocess.DEVNULL).stdout
