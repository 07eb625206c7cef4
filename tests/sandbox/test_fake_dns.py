from ipaddress import IPv4Address

import dns.message
from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.sandbox.linux.fake_dns import FakeDns

QUERY = dns.message.make_query("example.test", "A").to_wire()


def ask(fake_dns, name, kind="A"):
    query = dns.message.make_query(name, kind)
    reply = dns.message.from_wire(fake_dns.answer(query.to_wire()))
    assert query.is_response(reply)
    return [IPv4Address(record.address) for records in reply.answer for record in records]


@given(st.lists(st.sampled_from(["a.test", "A.TEST", "b.test", "c.test", "d.test", "e.test"])))
def test_address_stands_for_the_name_last_given_it_even_when_the_block_is_full(names):
    fake_dns, given_out = FakeDns(size=3), {}
    for name in names:
        given_out.pop(name.lower(), None)
        [given_out[name.lower()]] = ask(fake_dns, name)
        assert all(fake_dns.host_at(address).text == asked for asked, address in list(given_out.items())[-3:])


def test_other_questions_get_no_address():
    assert [
        ask(FakeDns(), *question)
        for question in (("a.test", "AAAA"), ("a.test", "TXT"), ("a\\000b.test",), ("a\\.b.test",))
    ] == [[]] * 4


@given(
    st.binary()
    | st.builds(
        lambda at, junk: QUERY[:at] + junk + QUERY[at + len(junk) :], st.integers(0, len(QUERY)), st.binary(max_size=3)
    )
)
def test_any_bytes_get_a_valid_reply_or_none(wire):
    reply = FakeDns().answer(wire)
    assert reply is None or dns.message.from_wire(reply).id == int.from_bytes(wire[:2])
