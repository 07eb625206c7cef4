"""This machine's own addresses."""

from ipaddress import ip_address

import ifaddr

from dsh_egress.model.host import Address


def own_addresses() -> frozenset[Address]:
    found = (entry.ip for adapter in ifaddr.get_adapters() for entry in adapter.ips)
    return frozenset(ip_address(ip if isinstance(ip, str) else ip[0]) for ip in found)
