"""Whose code is running, judged by the stack."""

import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """From the innermost outwards, as far as the app's entrance."""
    while frame is not None and frame.f_code.co_qualname != "Flask.wsgi_app":
        yield frame
        frame = frame.f_back


def is_in(frame: FrameType, *packages: str) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return any(module.startswith(f"{package}.") for package in packages)


def is_under(frame: FrameType | None, *packages: str) -> bool:
    return any(is_in(caller, *packages) for caller in frames_from(frame))


def callers(frame: FrameType) -> list[FrameType]:
    """The frames that are neither Python's own nor ours."""
    others = sys.stdlib_module_names | {"flask_idem"}
    return [
        caller
        for caller in frames_from(frame)
        if str(caller.f_globals.get("__name__")).partition(".")[0] not in others
    ]


def place_of(frames: list[FrameType]) -> str:
    """A line of the project's own code if there is one, and otherwise a library's."""
    own = (frame for frame in frames if not frame.f_code.co_filename.startswith(_INSTALLED))
    frame = next(own, frames[0])
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
