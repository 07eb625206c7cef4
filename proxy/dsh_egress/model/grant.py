"""What an allow rule for a request's host and port must say, beyond naming them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Grant:
    private: bool = False
    opaque: bool = False
    read: bool = False
    methods: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    model: bool = False
    any_login: bool = False
    secrets: tuple[str, ...] = ()


EVERYTHING = Grant()
