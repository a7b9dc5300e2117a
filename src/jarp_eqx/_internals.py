"""Each read of stack frames, or of a dependency's names or private state."""

import sys
import types
from collections.abc import Iterator

import jax
import jax.core
from jax.extend.core import find_top_trace

_LIBRARIES = ("jarp_eqx.", "jax.", "equinox.", "jaxtyping.")


def is_library(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(_LIBRARIES)


def user_frame() -> tuple[types.FrameType, int]:
    """The innermost frame of the user's, and its `stacklevel` for our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and is_library(frame):
        frame, level = frame.f_back, level + 1
    return frame, level


def current_trace() -> jax.core.Trace:
    return find_top_trace(())


def trace_kind(trace: jax.core.Trace) -> str:
    # JAX does not export the classes of its traces.
    return type(trace).__name__


def _active_traces() -> Iterator[jax.core.Trace]:
    trace = current_trace()
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def _active_kinds() -> Iterator[str]:
    return map(trace_kind, _active_traces())


def staged_for() -> str | None:
    """What the program that is being written is for: `"jit"`, `"scan"` and so on."""
    for trace in _active_traces():
        if frame := getattr(trace, "frame", None):
            return frame.debug_info.traced_for
    return None


def is_staging() -> bool:
    """Whether operations are being written into a program, as under `jit`."""
    return "DynamicJaxprTrace" in _active_kinds()


def jit_is_disabled() -> bool:
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def is_compiling() -> bool:
    """False where a jitted function runs eagerly: `disable_jit`, or `debug_nans`."""
    return is_staging() and not jit_is_disabled()


def is_tracing() -> bool:
    """Whether any transform is active: `jit`, but also an eager `grad` or `vmap`."""
    return any(kind not in ("EvalTrace", "Interpreter") for kind in _active_kinds())
