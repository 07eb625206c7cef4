"""These addresses are inputs to the pure decision only. Nothing here opens a socket."""

from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.policies import verdict_of

REFUSED = """0.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.9.9.9 169.254.1.1 172.16.0.0 172.31.255.255
    192.0.0.9 192.0.2.1 192.88.99.1 192.168.0.1 198.19.255.255 198.51.100.1 203.0.113.1 224.0.0.1 255.255.255.255
    34.118.224.1 161.26.0.1 166.11.255.255 :: ::1 ::127.0.0.1 ::ffff:0:7f00:1 ::ffff:10.0.0.1 64:ff9b::a00:1
    64:ff9b:1::808:808 2002:7f00:1::1 2001::1 2001:1ff::1 2001:db8::1 3fff::1 fec0::1 fc00::1 fe80::1 ff02::1 4000::1
    2606:4700::5efe:a00:1 2606:4700::200:5efe:7f00:1 2606:4700::1%eth0""".split()  # noqa: SIM905
PUBLIC = "9.255.255.255 100.63.255.255 100.128.0.0 172.32.0.0 198.20.0.0 223.255.255.255 64:ff9b::808:808 ::ffff:8.8.8.8 2001:200::1 2606:4700::5efe:808:808"
METADATA = """169.254.169.254 169.254.170.2 169.254.170.23 169.254.0.23 169.254.10.10 169.254.42.42 100.100.100.200 100.96.0.96
    192.0.0.192 168.63.129.16 fd00:ec2::254 fd20:ce::254 fd00:c1::a9fe:a9fe fd00:42::42 fd00:a9fe:a9fe::1
    fe80::a9fe:a9fe ::ffff:100.100.100.200 64:ff9b::a9fe:a9fe 2606:4700::5efe:a9fe:a9fe""".split()  # noqa: SIM905


@pytest.mark.parametrize("address", REFUSED + METADATA)
def test_non_public_address_is_refused(address):
    assert verdict_of("mode: report", "https://a.test/", at=["44.128.0.2", address]).reason == "non_public_address"


@pytest.mark.parametrize("address", PUBLIC.split())
def test_neighbours_of_the_ranges_are_public(address):
    assert verdict_of("", "https://a.test/", at=[address]).allowed


@pytest.mark.parametrize("address", METADATA)
@pytest.mark.parametrize("grant", ["true", '[0.0.0.0/0, "::/0"]'])
def test_no_grant_opens_metadata(address, grant):
    host = f"[{address}]" if ":" in address else address
    policy = f'allow: [{{host: a.test, private: {grant}}}, {{host: "{address}", private: {grant}}}]'
    for verdict in (
        verdict_of(policy, "http://a.test/", at=[address], fake_ip=True),
        verdict_of(policy, f"http://{host}/"),
    ):
        assert (verdict.reason, verdict.remedy) == ("non_public_address", "")


@given(st.ip_addresses(v=4))
def test_wrapping_an_address_changes_nothing_and_we_are_stricter_than_python(address):
    [allowed] = {
        verdict_of("", "https://a.test/", at=[f"{prefix}{address}"]).allowed for prefix in ("", "::ffff:", "64:ff9b::")
    }
    assert address.is_global or not allowed


def test_machines_own_public_address_is_refused():
    own = frozenset({ip_address("44.128.0.1")})
    assert verdict_of("", "https://a.test/", at=["::ffff:44.128.0.1"], own_addresses=own).reason == "non_public_address"
