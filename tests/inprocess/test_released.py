"""What users stored with the first release (6ac0150) still opens whole. That commit made the samples."""

import json
import shutil
from pathlib import Path

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from dsh_egress.audit.reader import Reader
from dsh_egress.config.clients import read_clients
from dsh_egress.net.authority import Authority
from dsh_egress.policy.file import read_policy
from dsh_egress.tools.trial import run_tests

SAMPLES = Path(__file__).parents[1] / "released"


def test_policy_still_passes_its_own_tests():
    outcomes = list(run_tests(read_policy(str(SAMPLES / "policy.yaml"))))
    assert outcomes and [outcome.text for outcome in outcomes if not outcome.passed] == []


def test_audit_records_lose_no_field():
    stored = [json.loads(line) for line in (SAMPLES / "audit.jsonl").read_text().splitlines()]
    read = [json.loads(msgspec.json.encode(record)) for record in Reader(SAMPLES / "audit.jsonl").records()]
    assert [{name: new[name] for name in old} for old, new in zip(stored, read, strict=True)] == stored


def test_stored_signed_policy_serves_while_its_server_is_away(world):
    shutil.copytree(SAMPLES / "policies", world.home / "state/policies")
    startup = world.startup(policy=["https://127.0.0.1:18443/signed.yaml"], policy_key=[SAMPLES / "signer.pub"])
    assert startup.sources.policy.base.file.document.revision == 7


def test_clients_file_names_its_client():
    assert [login.name for login in read_clients([], SAMPLES / "clients").logins.values()] == ["ci"]


def test_ca_is_kept(tmp_path):
    """The sample's key was thrown away, so its certificate is made again with a new one, and stored as it was."""
    sample, key = (
        x509.load_pem_x509_certificate((SAMPLES / "ca.pem").read_bytes()),
        ec.generate_private_key(ec.SECP256R1()),
    )
    lifetime = sample.not_valid_before_utc, sample.not_valid_after_utc.replace(year=2999)
    draft = x509.CertificateBuilder(
        sample.issuer, sample.subject, key.public_key(), 1, *lifetime, list(sample.extensions)
    )
    certificate = draft.sign(key, hashes.SHA256()).public_bytes(pem.Encoding.PEM)
    (tmp_path / "ca-key.pem").write_bytes(
        key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()) + certificate
    )
    assert Authority.kept_in(tmp_path, None, None).pem == certificate
