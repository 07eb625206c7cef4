"""How we speak to the person at the terminal."""

import contextlib
import os


class UserError(Exception):
    """Something that the user can mend. It is printed without a traceback, and the exit status is 2."""


def printable(text: str) -> str:
    """Spell out control and direction characters, so that text from traffic cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plain_ascii(text: str) -> str:
    """For a question, where no letter may pass for another."""
    return printable(text).encode("ascii", "backslashreplace").decode()


def say(text: str) -> None:
    """Write to stderr in one call, so that the lines of several processes stay whole."""
    lines = "\n".join(map(printable, text.split("\n")))
    with contextlib.suppress(OSError):
        os.write(2, f"dsh-egress: {lines}\n".encode())


def locate(error: Exception) -> str:
    """For a fault of our own. Its text may quote traffic or a secret, so only its type and place are given."""
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"internal error: {type(error).__name__} in {frame.name}, line {frame.lineno}"


def explain(error: Exception) -> str:
    """One line for an error that stops us."""
    if isinstance(error, OSError) and error.strerror:
        reason = error.strerror.partition(" (while attempting")[0]  # socket.create_server repeats the address
        return f"{error.filename}: {reason}" if error.filename else reason
    return str(error) or type(error).__name__
