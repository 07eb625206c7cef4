"""The world's name server. It records every query."""

import socket
import threading

import dns.flags
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from tests.e2e.lab.network import DNS, PUBLIC


class NameServer:
    """`zone` maps a name to its addresses, a function of the query type, another name, or a fault.

    A name that it lacks has the public origin's address.
    """

    def __init__(self, network, address=DNS, port=53):
        self.zone, self.queries, self.ttl = {}, [], 0
        with network.in_world():
            udp = socket.socket(type=socket.SOCK_DGRAM)
            udp.bind((address, port))
        threading.Thread(target=self._serve_udp, args=[udp], daemon=True).start()
        threading.Thread(target=self._serve_tcp, args=[network.listen(port, address)], daemon=True).start()

    def reset(self):
        self.zone.clear()
        self.queries.clear()

    def answer(self, wire, over_udp=False):
        query = dns.message.from_wire(wire)
        question, reply = query.question[0], dns.message.make_response(query)
        name, kind = question.name.to_text(omit_final_dot=True).lower(), dns.rdatatype.to_text(question.rdtype)
        self.queries.append(name)
        entry = self.zone.get(name, [PUBLIC])
        entry = entry(kind) if callable(entry) else entry
        while isinstance(entry, str) and "." in entry:
            reply.answer.append(dns.rrset.from_text(name + ".", 0, "IN", "CNAME", entry + "."))
            name, entry = entry, self.zone.get(entry, [PUBLIC])
        if entry == "silence":
            return None
        if entry == "truncate":
            reply.flags |= dns.flags.TC * over_udp
            entry = [] if over_udp else [PUBLIC]
        if isinstance(entry, str):
            reply.set_rcode(dns.rcode.from_text(entry))
        elif kind in ("A", "AAAA") and (found := [a for a in entry if (":" in a) == (kind == "AAAA")]):
            reply.answer.append(dns.rrset.from_text(name + ".", self.ttl, "IN", kind, *found))
        return reply.to_wire(want_shuffle=False)

    def _serve_udp(self, udp):
        while True:
            wire, sender = udp.recvfrom(4096)
            if reply := self.answer(wire, over_udp=True):
                udp.sendto(reply, sender)

    def _serve_tcp(self, listener):
        while True:
            with listener.accept()[0] as client, client.makefile("rb") as stream:
                reply = self.answer(stream.read(int.from_bytes(stream.read(2)))) or b""
                client.sendall(len(reply).to_bytes(2) + reply)
