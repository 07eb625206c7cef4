"""A list of hosts, such as a threat feed, compiled into a table that is searched without being loaded.

The table is a line of JSON, an array of offsets, and the buckets of a hash table. A bucket is text: for each entry a
line feed, a key, a tab and the entry's line number. A key is `name`, `.name` for its subdomains, or a range.
"""

import json
import mmap
import re
from array import array
from collections.abc import Iterable, Iterator
from ipaddress import ip_address
from itertools import accumulate
from zlib import crc32

from dsh_egress.model.addresses import readings
from dsh_egress.model.host import Address, Host, Malformed
from dsh_egress.model.pattern import Pattern, parse_pattern

FORMAT = 1
_MOST_PROBLEMS = 20
_BYTES_PER_BUCKET = 512
_PLAIN = re.compile(r"(?:(?:0\.0\.0\.0|127\.0\.0\.1)[ \t]+)?((?:[a-z0-9_-]{1,63}\.){1,3}[a-z]{2,24})\s*")
_COMMENT = re.compile(r"^[!\[](?![0-9a-fA-F:]+\]).*|(?:^|\s)[#;].*")
_ADBLOCK = re.compile(r"\|\|([^^]+)\^")
_ALWAYS_IN_A_HOSTS_FILE = re.compile(r"local|localhost(?:\.localdomain)?|broadcasthost|ip6-\w+|0\.0\.0\.0")


class HostList:
    def __init__(self, table: bytes | mmap.mmap) -> None:
        start = table.find(b"\n") + 1
        header = json.loads(table[:start])
        self.source: object = header["source"]
        """Whatever the caller knows this version of the list by."""
        self.digest: str = header["digest"]
        self.size: int = header["size"]
        self.problems: list[str] = header["problems"]
        self._host_bits: list[tuple[int, int]] = header["ranges"]
        self._buckets: int = header["buckets"]
        self._table, self._first = table, start + 4 * (self._buckets + 1)
        if header["format"] != FORMAT or len(table) != self._first + header["bytes"]:
            raise ValueError("the table is damaged, or from another release")
        self._offsets = memoryview(table)[start : self._first].cast("I")

    def line_of(self, host: Host) -> int:
        """The number of a line that names it, or 0."""
        line, parent = self._find(host.key), host.text
        if host.address is not None:
            return line or self.line_of_address(host.address)
        while not line and (parent := parent.partition(".")[2]):
            line = self._find(f".{parent}")
        return line

    def line_of_address(self, address: Address) -> int:
        reached = {address, *(one for one, _ in readings(address))} if self._host_bits else ()
        keys = (_range_key(one, bits) for version, bits in self._host_bits for one in reached if one.version == version)
        return next(filter(None, map(self._find, keys)), 0)

    def _find(self, key: str) -> int:
        bucket, entry = crc32(key.encode()) % self._buckets, f"\n{key}\t".encode()
        at = self._table.find(entry, self._first + self._offsets[bucket], self._first + self._offsets[bucket + 1])
        return int(self._table[at + len(entry) : at + len(entry) + 10].partition(b"\n")[0]) if at >= 0 else 0


def compile_list(lines: Iterable[str], size: int, name: str, digest: str, source: object) -> Iterator[bytes]:
    """The parts of the table. `size` is the list's, in bytes."""
    buckets = [bytearray() for _ in range(size // _BYTES_PER_BUCKET + 1)]
    ranges: set[tuple[int, int]] = set()
    problems, entries, bad = [], 0, 0
    for number, line in enumerate(lines, 1):
        try:
            keys = [plain[1]] if (plain := _PLAIN.fullmatch(line)) else _keys_in(line, ranges)
        except Malformed as error:
            bad += 1
            problems += [f"{name}:{number}: skipped: {error}"] if bad <= _MOST_PROBLEMS else []
            continue
        entries += bool(keys)
        for key in map(str.encode, keys):
            buckets[crc32(key) % len(buckets)] += b"\n%s\t%d" % (key, number)
    problems += [f"{name}: {bad - _MOST_PROBLEMS:,} more lines were skipped"] if bad > _MOST_PROBLEMS else []
    offsets = array("I", accumulate(map(len, buckets), initial=0))
    header = {"format": FORMAT, "source": source, "digest": digest, "size": entries, "problems": problems}
    yield (
        json.dumps(header | {"ranges": sorted(ranges), "buckets": len(buckets), "bytes": offsets[-1]}).encode() + b"\n"
    )
    yield offsets.tobytes()
    yield from map(bytes, buckets)


def _keys_in(line: str, ranges: set[tuple[int, int]]) -> list[str]:
    words = _COMMENT.sub("", line.strip()).split()
    if len(words) > 1:
        try:
            ip_address(words[0])
        except ValueError:
            raise Malformed("write one name to a line, or an address and then names, as in a hosts file") from None
        words = [word for word in words[1:] if not _ALWAYS_IN_A_HOSTS_FILE.fullmatch(word.lower())]
    keys = []
    for pattern in map(_pattern_of, words):
        if network := pattern.network:
            ranges.add((network.version, bits := network.max_prefixlen - network.prefixlen))
            keys.append(_range_key(network.network_address, bits))
        else:
            keys += [pattern.name] * (pattern.stars != "*.") + [f".{pattern.name}"] * bool(pattern.stars)
    return keys


def _pattern_of(word: str) -> Pattern:
    if "://" in word:
        raise Malformed("a list holds hosts, not URLs")
    word = f".{adblock[1]}" if (adblock := _ADBLOCK.fullmatch(word)) else word
    pattern = parse_pattern(f"**{word}" if word.startswith(".") else word)
    if "*" in pattern.name:
        raise Malformed("in a list, a wildcard must be the whole first label")
    return pattern


def _range_key(address: Address, bits: int) -> str:
    return f"{address.version}/{bits}/{int(address) >> bits:x}"
