"""Whether a host name looks like encoded data. It is a guess: the read budget is what bounds names that pass."""

import re
from functools import lru_cache

from dsh_egress.model.host import Host

_MOST_RANDOM_CHARACTERS = 20  # a CDN's own identifiers have up to about 16
_LONGEST_NAME = 110
_RUN = re.compile(r"[a-z0-9]{6,}")
_LETTER_MEETS_DIGIT = re.compile(r"(?=[a-z][0-9]|[0-9][a-z])")
_HEX = re.compile(r"[0-9a-f]{8,}")
_PUNYCODE = re.compile(r"\bxn--[a-z0-9-]*")


def looks_encoded(host: Host) -> bool:
    return _name_looks_encoded(host.text) if host.address is None else False


@lru_cache(maxsize=4096)
def _name_looks_encoded(name: str) -> bool:
    runs = _RUN.findall(_PUNYCODE.sub("", name))
    return len(name) > _LONGEST_NAME or sum(len(run) for run in runs if _is_random(run)) > _MOST_RANDOM_CHARACTERS


def _is_random(run: str) -> bool:
    vowels = sum(map(run.count, "aeiouy"))
    has_few_vowels = len(run) >= 12 and vowels < len(run) / 4
    return has_few_vowels or _HEX.fullmatch(run) is not None or len(_LETTER_MEETS_DIGIT.findall(run)) >= 3
