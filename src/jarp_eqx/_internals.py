"""Each read of stack frames, or of a dependency's names or private state.

Every function here is a bet on today's JAX, Equinox, jaxtyping or CPython. Each says
what forces the bet, and what happens if a release loses it. None runs at import.
"""

import dataclasses
import functools
import inspect
import re
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.core
from jax.extend.core import Primitive, find_top_trace


def _warn_of_change(library: str, consequence: str) -> None:
    warnings.warn(
        f"This version of {library} differs from those that jarp-eqx knows, so "
        f"{consequence}. Upgrade jarp-eqx, or use an older {library}.",
        RuntimeWarning,
        stacklevel=user_frame()[1],
    )


# Stack frames. Python 3.11 has no way to skip a package in a warning or a traceback.
# If a library is renamed, a message points at its line and not at the user's.

_LIBRARIES = ("jarp_eqx.", "jax.", "equinox.", "jaxtyping.")


def _is_library(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(_LIBRARIES)


def user_frame() -> tuple[types.FrameType, int]:
    """The innermost frame of the user's, and its `stacklevel` for our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and _is_library(frame):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str) -> None:
    """Warn at the user's line, however deep in the libraries we are."""
    warnings.warn(message, stacklevel=user_frame()[1])


def hide_our_frames(error: BaseException) -> None:
    """Drop the libraries' frames that lead to the user's code, as JAX drops its own."""
    if jax.config.jax_traceback_filtering == "off":  # pyright: ignore[reportAttributeAccessIssue]
        return
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    shown, reached_user = None, False
    for entry in reversed(entries):
        reached_user |= not _is_library(entry.tb_frame)
        if not (reached_user and _is_library(entry.tb_frame)):
            shown = types.TracebackType(
                shown, entry.tb_frame, entry.tb_lasti, entry.tb_lineno
            )
    error.__traceback__ = shown


def enclosing_locals(qualname: str, names: Collection[str]) -> dict[str, object]:
    """These names among the locals of the running functions that `qualname` is in.

    A string annotation has no closure. If frames are named otherwise, the names are
    not found, and stand for `Any` as every unknown name does.
    """
    found, frame = {}, inspect.currentframe()
    while names and frame:
        if qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            found = {n: v for n, v in frame.f_locals.items() if n in names} | found
        frame = frame.f_back
    return found


# CPython


def _origin(method: object) -> str | None:
    """The outermost scope that a function was written in."""
    inner = inspect.unwrap(method) if callable(method) else None
    code = getattr(inner, "__code__", None)
    is_code = isinstance(code, types.CodeType)
    return code.co_qualname.partition(".")[0] if is_code else None


@functools.cache
def _origin_of_generated() -> str | None:
    @dataclasses.dataclass
    class Probe:
        def by_hand(self) -> None: ...

    origin = _origin(Probe.__eq__)
    if origin in (None, "__eq__", "Probe", _origin(Probe.by_hand)):
        _warn_of_change("Python", "a dataclass C(1) may count as the same as C(1.0)")
    return origin


def is_generated(method: object) -> bool:
    """Whether `dataclasses` wrote this method.

    It leaves no mark, but writes them all inside one function, whose name we learn
    from a class of our own. If that stops telling them apart, the first use warns.
    """
    return (origin := _origin(method)) is not None and origin == _origin_of_generated()


# JAX's traces. JAX exports neither their classes nor the chain of enclosing ones.


def current_trace() -> jax.core.Trace:
    return find_top_trace(())


def _active_traces() -> Iterator[jax.core.Trace]:
    trace = current_trace()
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


@functools.cache
def _trace_classes() -> tuple[type, type]:
    """The classes of the trace that evaluates, and of the one that writes a program.

    We learn them by tracing. If the chain is lost, the first use warns.
    """
    seen: list[list[type]] = []

    def note() -> None:
        seen.append(list(map(type, _active_traces())))

    with jax.core.eval_context():
        note()
        jax.make_jaxpr(lambda: (note(), jax.vmap(note, axis_size=1)()))()
    evaluating, staging, batching = seen
    if staging[0] not in batching:
        _warn_of_change("JAX", "code under vmap or grad inside jit is taken for eager")
    return evaluating[0], staging[0]


def transforms_values(trace: jax.core.Trace) -> bool:
    """Whether a trace is one of `grad`, `vmap` and the like: not `jit`, nor none."""
    return type(trace) not in _trace_classes() and not _is_ours(trace)


def _is_ours(trace: jax.core.Trace) -> bool:
    return type(trace).__module__.startswith("jarp_eqx.")


def is_staging() -> bool:
    """Whether operations are being written into a program, as under `jit`."""
    return _trace_classes()[1] in map(type, _active_traces())


def is_tracing() -> bool:
    """Whether any transform is active: `jit`, but also an eager `grad` or `vmap`."""
    evaluating, _ = _trace_classes()
    return any(type(t) is not evaluating and not _is_ours(t) for t in _active_traces())


def jit_is_disabled() -> bool:
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def is_compiling() -> bool:
    """False where a jitted function runs eagerly: `disable_jit`, or `debug_nans`."""
    return is_staging() and not jit_is_disabled()


def staged_for() -> str | None:
    """What the program that is being written is for: `"jit"`, `"scan"` and so on."""
    for trace in _active_traces():
        if frame := getattr(trace, "frame", None):
            return frame.debug_info.traced_for
    return None


def is_of_current_trace(value: object) -> bool:
    """Whether `value` is a tracer of the innermost transform.

    No public call gives a tracer's trace. Without the attribute the answer is no, and
    a `derived` value under a transform is computed at each read.
    """
    is_tracer = isinstance(value, jax.core.Tracer)
    return is_tracer and getattr(value, "_trace", None) is current_trace()


def calls_the_host(primitive: Primitive) -> bool:
    """Whether a primitive is a callback, which a pure one shows by its name alone.

    If one is renamed, `eqx.error_if` is reported in XLA's words, and later.
    """
    return "callback" in primitive.name or primitive.name == "debug_print"


class _TracerWithHook(jax.Array):
    """A tracer whose `__jax_array__` can be called, as Equinox's predicates expect.

    JAX 0.12 sets that attribute to `None`. All else is the tracer's own.
    """

    def __init__(self, tracer: jax.core.Tracer) -> None:
        object.__setattr__(self, "__jax_array__", lambda: tracer)

    def __getattribute__(self, name: str) -> object:
        hook = object.__getattribute__(self, "__jax_array__")
        return hook if name == "__jax_array__" else getattr(hook(), name)


def ask_predicate(predicate: Callable[[Any], object], leaf: Any) -> bool:
    """`predicate(leaf)`. If the stand-in stops working, the `TypeError` shows."""
    try:
        return bool(predicate(leaf))
    except TypeError as error:
        if (
            type(error) is not TypeError
            or getattr(leaf, "__jax_array__", ...) is not None
        ):
            raise
    return bool(predicate(_TracerWithHook(leaf)))


# Equinox


def jit_inside(wrapper: object) -> object | None:
    """The `jax.jit` in an `eqx.filter_jit`, which Equinox's cache keeps alive.

    Without the attribute, programs are freed only by `jax.clear_caches`.
    """
    return getattr(wrapper, "_cached", None)


def is_declared_abstract(cls: type) -> bool:
    """Whether `cls` was given `is_abstract=True`.

    Equinox shows that only by refusing a call, which we stop before it builds anything.
    If it words the refusal otherwise, a decorated abstract class can be called.
    """
    if not issubclass(cls, eqx.Module):
        return False

    def stop(cls: type) -> NoReturn:
        raise TypeError

    own = vars(cls).get("__new__")
    cls.__new__ = staticmethod(stop)
    try:
        type(eqx.Module).__call__(cls)
    except TypeError as error:
        return "abstract `equinox.Module`" in str(error)
    finally:
        del cls.__new__
        if own is not None:
            cls.__new__ = own
    return False


def state_entry_path(state: eqx.nn.State, index: int) -> str | None:
    """The dotted path of the layer that an entry of a `State` belongs to.

    Equinox keeps it, in JAX's spelling, only among the data of the node. Without it the
    entries go by position, and a file that has paths is refused for its keys.
    """
    marker = state.tree_flatten()[1][index]
    if not isinstance(marker, str):
        return None
    keys = re.findall(r"\.(\w+)|\['(.*?)'\]|\[(.*?)\]", marker)
    return ".".join(map("".join, keys))


def _inference_mode_wants() -> bool | None:
    frame, equinox = sys._getframe(1), eqx.nn.inference_mode
    while frame and (
        frame.f_globals is globals() or frame.f_code.co_name == "__getattribute__"
    ):
        frame = frame.f_back
    if frame is None or frame.f_globals is not equinox.__globals__:
        return None
    while frame and frame.f_code is not equinox.__code__:
        frame = frame.f_back
    # It asks twice, and the second time the leaves are wrapped; metadata never is.
    return frame.f_locals["value"] if frame else True


@functools.cache
def _check_inference_mode() -> None:
    seen = []

    def __getattribute__(self: object, name: str) -> object:
        if name == "inference":
            seen.append(_inference_mode_wants())
        return object.__getattribute__(self, name)

    probe = type("Probe", (), {"__getattribute__": __getattribute__})()
    eqx.nn.inference_mode([probe], False)
    if False not in seen:
        _warn_of_change("Equinox", "inference_mode may skip a flag that is metadata")


def inference_mode_wants() -> bool | None:
    """The flag's value, if it is `eqx.nn.inference_mode` that is reading an attribute.

    It has no hook, so only the stack tells. If that fails, the first use warns.
    """
    _check_inference_mode()
    return _inference_mode_wants()


# jaxtyping


def array_refusal(hint: Any, array: object) -> str:
    """Why an array does not fit a jaxtyping annotation, or "" if it does.

    `isinstance` gives no reason. Without the method, each check raises.
    """
    return hint.__instancecheck_str__(array)
