"""The core's reads of stack frames, or of a dependency's names or private state.

Every function here relies on a detail of JAX, Equinox, jaxtyping or CPython that no
public interface gives, and says which. None runs at import. The tests hold each detail
against the oldest and the newest supported versions, so a release that changes one
fails there.
"""

import contextlib
import inspect
import re
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.core
from jax.extend.core import (
    Jaxpr,
    JaxprEqn,
    Primitive,
    jaxprs_in_params,
    primitives,
    take_current_trace,
)

# Stack frames. Python 3.11 has no way to skip a package in a warning or a traceback.

_LIBRARIES = ("jarp_eqx.", "jax.", "equinox.", "jaxtyping.")


def stack_frames() -> Iterator[types.FrameType]:
    """The frames on the stack, from the caller outwards."""
    frame = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_library(frame: types.FrameType) -> bool:
    name = frame.f_globals.get("__name__", "")
    # `abc` builds each class, and `contextlib` ends each block.
    return name.startswith(_LIBRARIES) or name in ("abc", "contextlib")


def user_frame() -> tuple[types.FrameType, int]:
    """The innermost frame of the user's code, and its `stacklevel` for our caller."""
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
    """Look up `names` in the running functions that enclose the definition `qualname`.

    A string annotation has no closure, so only the stack has its local names.
    """
    visible: dict[str, object] = {}
    if not names:
        return visible
    for frame in stack_frames():
        if qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            own = {n: value for n, value in frame.f_locals.items() if n in names}
            visible = own | visible  # an inner scope hides an outer one
    return visible


def pickler_copies_scripts() -> bool:
    """Whether the running pickler stores what `__main__` defines by value.

    cloudpickle and dill do, for a worker that has no copy of the script. An object is
    not told who pickles it, so only the stack shows. joblib and Ray bundle cloudpickle.
    """
    modules = (frame.f_globals.get("__name__", "") for frame in stack_frames())
    return any({"cloudpickle", "dill"} & set(name.split(".")) for name in modules)


# CPython


@contextlib.contextmanager
def ignoring(category: type[Warning], start: str = "") -> Iterator[None]:
    """Ignore one kind of warning for a while.

    `warnings.catch_warnings` swaps the whole list of filters, and so loses what other
    threads do meanwhile. This adds one filter and takes it out again.
    """
    filters: Any = warnings.filters
    own = ("ignore", re.compile(start), category, None, 0)
    filters.insert(0, own)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the user has reset the filters
            filters.remove(own)


def is_generated(method: object) -> bool:
    """Whether `dataclasses` wrote this method.

    It leaves no mark, but it compiles every method inside one helper function, whose
    name stays in the code object.
    """
    inner = inspect.unwrap(method) if callable(method) else None
    code = getattr(inner, "__code__", None)
    if not isinstance(code, types.CodeType):
        return False
    return code.co_qualname.startswith("__create_fn__.")


# JAX's traces. JAX exports neither their classes nor the chain of enclosing ones.

EVALUATING, STAGING = "EvalTrace", "DynamicJaxprTrace"


def current_trace() -> jax.core.Trace:
    with take_current_trace() as trace:
        return trace


def is_our_trace(trace: jax.core.Trace) -> bool:
    return type(trace).__module__.startswith("jarp_eqx.")


def _active_traces() -> Iterator[str]:
    """The class names of JAX's active traces, innermost first."""
    trace = current_trace()
    while trace is not None:
        if not is_our_trace(trace):
            yield type(trace).__name__
        trace = getattr(trace, "parent_trace", None)


def is_staging() -> bool:
    """Whether operations are being written into a program, as under `jit`."""
    return STAGING in _active_traces()


def is_tracing() -> bool:
    """Whether any transform is active: `jit`, but also an eager `grad` or `vmap`."""
    return any(name != EVALUATING for name in _active_traces())


def jit_is_disabled() -> bool:
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def is_compiling() -> bool:
    """False where a jitted function runs eagerly: `disable_jit`, or `debug_nans`."""
    return is_staging() and not jit_is_disabled()


def is_of_current_trace(value: object) -> bool:
    """Whether `value` is a tracer of the innermost transform.

    No public call gives a tracer's trace.
    """
    is_tracer = isinstance(value, jax.core.Tracer)
    return is_tracer and getattr(value, "_trace", None) is current_trace()


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of a program and of the programs nested in it, once each."""
    pending, seen = [jaxpr], set()
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)


def calls_the_host(primitive: Primitive) -> bool:
    """Whether a primitive is a callback. A pure one has no effect to tell it by."""
    return "callback" in primitive.name or primitive.name == "debug_print"


def inputs_read(jaxpr: Jaxpr) -> list[bool]:
    """For each input of a program, whether its results depend on it.

    Only JAX's own pass for dead code can see through nested programs.
    """
    from jax.interpreters.partial_eval import dce_jaxpr

    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def with_weak_type(array: jax.Array, is_weak: bool) -> jax.Array:
    """Set whether an array's type is weak, which only the primitive of casts can."""
    if jax.typeof(array).weak_type == is_weak:
        return array
    return primitives.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=is_weak, sharding=None
    )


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
    """`predicate(leaf)`, also for Equinox's predicates on a tracer."""
    try:
        return bool(predicate(leaf))
    except TypeError as error:
        has_null_hook = getattr(leaf, "__jax_array__", ...) is None
        if type(error) is not TypeError or not has_null_hook:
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

    Equinox keeps such classes in a set beside its metaclass, and has no public test.
    """
    names = vars(type(eqx.Module))["__call__"].__globals__
    return cls in names.get("_abstract_module_registry", ())


def state_entry_path(state: eqx.nn.State, index: int) -> str | None:
    """The dotted path of the layer that an entry of a `State` belongs to.

    Equinox keeps the path, in JAX's spelling, only among the data of the node.
    """
    marker = state.tree_flatten()[1][index]
    if not isinstance(marker, str):
        return None
    keys = re.findall(r"\.(\w+)|\['(.*?)'\]|\[(.*?)\]", marker)
    return ".".join(map("".join, keys))


def inference_mode_wants() -> bool | None:
    """The flag's value, if it is `eqx.nn.inference_mode` that is reading an attribute.

    That function has no hook for a class, so only the stack tells.
    """
    equinox = eqx.nn.inference_mode
    frame = sys._getframe(1)
    while frame and frame.f_code.co_name == "__getattribute__":
        frame = frame.f_back
    if frame is None or frame.f_globals is not equinox.__globals__:
        return None
    while frame and frame.f_code is not equinox.__code__:
        frame = frame.f_back
    # It asks twice, and the second time the leaves are wrapped; metadata never is.
    return frame.f_locals["value"] if frame else True


# optax

_OPTAX_WRAPPERS = ("MultiSteps.update", "apply_if_finite.<locals>.update")


def gradients_of_optax_wrapper() -> object:
    """The gradients of the `MultiSteps` or `apply_if_finite` that calls us, or `None`.

    Their error for a missing gradient arises outside the optimiser that they wrap, and
    `MultiSteps` does not pass its own gradients on, so only the stack tells.
    """
    for frame in stack_frames():
        is_of_optax = frame.f_globals.get("__name__", "").startswith("optax.")
        if is_of_optax and frame.f_code.co_qualname in _OPTAX_WRAPPERS:
            return frame.f_locals.get("updates")
    return None


# jaxtyping


def array_refusal(hint: Any, array: object) -> str:
    """Why an array does not fit a jaxtyping annotation, or "" if it does.

    `isinstance` gives no reason.
    """
    return hint.__instancecheck_str__(array)
