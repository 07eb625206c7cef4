"""DNS inside the namespace. Each name gets a stand-in address, and no query is ever forwarded."""

from ipaddress import IPv4Address

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from dsh_egress.model.addresses import STAND_INS, known_addresses
from dsh_egress.model.host import Host, Malformed, host_of, parse_host
from dsh_egress.sandbox.linux.network import HOST_LOOPBACK

_TTL = 60


class FakeDns:
    def __init__(self, size: int = STAND_INS.num_addresses - 1) -> None:
        self._size = size
        self._addresses: dict[Host, IPv4Address] = {}  # least recently asked for first
        self._hosts = {HOST_LOOPBACK: Host("localhost")}

    def host_at(self, address: IPv4Address) -> Host:
        """What a connection to this address is for: the name that was asked for, or else the address itself."""
        return self._hosts.get(address) or host_of(address)

    def answer(self, wire: bytes) -> bytes | None:
        try:
            query = dns.message.from_wire(wire, question_only=True)
            reply = dns.message.make_response(query, recursion_available=True)
        except (dns.exception.DNSException, ValueError):
            return None
        if len(query.question) != 1 or query.opcode() != dns.opcode.QUERY:
            return None
        question = query.question[0]
        try:
            host = parse_host(question.name.to_text())
        except Malformed:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        else:
            if (question.rdtype, question.rdclass) == (dns.rdatatype.A, dns.rdataclass.IN):
                address = (known_addresses(host) or [self._address_of(host)])[0]
                reply.answer.append(dns.rrset.from_text(question.name, _TTL, "IN", "A", str(address)))
        return reply.to_wire()

    def _address_of(self, host: Host) -> IPv4Address:
        address = self._addresses.pop(host, None)
        if address is None:
            if len(self._addresses) == self._size:
                address = self._addresses.pop(next(iter(self._addresses)))
            else:
                address = STAND_INS[1 + len(self._addresses)]
        self._addresses[host], self._hosts[address] = address, host
        return address
