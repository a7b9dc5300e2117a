"""Tell the user's stack frames from the libraries', for warnings and errors."""

import sys
import types

_LIBRARIES = ("jarp_eqx.", "jax.", "equinox.", "jaxtyping.")


def is_library(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(_LIBRARIES)


def user_frame() -> tuple[types.FrameType, int]:
    """The innermost frame of the user's, and its `stacklevel` for our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and is_library(frame):
        frame, level = frame.f_back, level + 1
    return frame, level
