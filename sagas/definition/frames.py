"""Whose code a frame is running."""

from collections.abc import Iterator
from traceback import walk_tb
from types import FrameType


def full_name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__', '')}.{frame.f_code.co_qualname}"


def package_of(frame: FrameType | None) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""


def frames_of(error: BaseException) -> Iterator[FrameType]:
    return (frame for frame, _ in walk_tb(error.__traceback__))


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """From this frame outwards, within the callback that an event loop is running."""
    while frame and frame.f_code.co_qualname != "Handle._run":
        yield frame
        frame = frame.f_back
