from ipaddress import ip_address

import pytest

from dsh_egress.messages import UserError
from dsh_egress.model.host import parse_host
from dsh_egress.net.parent import parse_parent


@pytest.mark.parametrize(
    ("host", "port", "address", "carried"),
    [
        ("corp.test", 443, None, False),
        ("a.b.corp.test", 443, None, False),
        ("notcorp.test", 443, None, True),
        ("one.test", 8443, None, False),
        ("one.test", 443, None, True),
        ("x.test", 443, "10.1.1.1", False),
        ("x.test", 443, "127.0.0.1", False),
        ("localhost", 80, None, False),
    ],
)
def test_no_proxy(host, port, address, carried):
    parent = parse_parent("parent.test:3128", "*.CORP.test, one.test:8443 10.0.0.0/8,,<local>", False)
    assert parent.carries(parse_host(host), port, (ip_address(address),) if address else ()) is carried


def test_login_is_decoded_and_never_shown():
    parent = parse_parent("http://me:p%40ss@parent.test", "", False)
    assert (parent.authorization, "p%40ss" in repr(parent)) == (b"Basic bWU6cEBzcw==", False)
    with pytest.raises(UserError, match="only http") as caught:
        parse_parent("socks5://me:hidden@parent.test", "", False)
    assert "hidden" not in str(caught.value)
