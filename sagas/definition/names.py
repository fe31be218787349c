import re
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from types import FrameType

from sagas.core.errors import DefinitionError

# Names become task names and ids, which Flower puts in URLs and AMQP limits to 255 bytes.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def checked_name(kind: str, name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DefinitionError(
            f"{name!r} cannot name a {kind}: use 1 to 64 letters, digits, '_' or '-'"
        )
    return name


def checked_remote_name(name: object) -> str:
    parts = name.split(".") if isinstance(name, str) else []
    if not 2 <= len(parts) <= 3 or parts[0] == "sagas" or not all(map(_NAME.fullmatch, parts)):
        raise DefinitionError(
            f"{name!r} cannot name a command: use its service, a dot and what it does, such as "
            "'billing.charge'"
        )
    return str(name)


def service_of(remote: str) -> str:
    return remote.partition(".")[0]


def suggestion(name: str, known: Iterable[str]) -> str:
    choices = sorted(set(map(str, known)))
    if nearest := get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def importing_module() -> str | None:
    """The module whose top-level code is running, through however many helper functions."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get("__name__") if frame else None
