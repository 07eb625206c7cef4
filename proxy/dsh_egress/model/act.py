"""What a request does, as far as consent goes: it reads, or it sends."""

from dataclasses import dataclass
from enum import Enum, auto


class Deed(Enum):
    READ = auto()

    # Reads, which count as sends at a host that no rule names.
    ENCODED_NAME = auto()
    OVER_BUDGET = auto()

    UPLOAD = auto()
    CHANGE = auto()
    """A method that is not a read's, with no body."""
    WEBSOCKET = auto()
    PUSH = auto()
    PUSH_IMAGE = auto()
    PUBLISH = auto()
    CREATE_REPOSITORY = auto()
    COMMENT = auto()
    OPEN_ISSUE = auto()
    OPEN_PULL_REQUEST = auto()
    GRAPHQL = auto()
    PROVIDER_FETCH = auto()


_READS = (Deed.READ, Deed.ENCODED_NAME, Deed.OVER_BUDGET)


@dataclass(frozen=True, slots=True)
class Act:
    deed: Deed
    subject: str = ""
    """The repository or image, as a path."""
    paths: tuple[str, ...] = ()
    """Patterns for all the requests of this act, if it takes more than one."""
    size: int | None = 0
    """Of the body. None if it is not declared."""
    other_methods: tuple[str, ...] = ()
    """What a server might take the method for."""

    @property
    def is_read(self) -> bool:
        return self.deed in _READS


READ = Act(Deed.READ)
SEND = Act(Deed.UPLOAD, size=None)
