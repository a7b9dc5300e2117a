"""The one policy for running in Python what JAX cannot trace."""

import dataclasses
import re
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._internals import hide_our_frames, is_staging, user_frame
from jarp_eqx._options import option
from jarp_eqx._partition._arrays import flatten, to_host_array
from jarp_eqx._partition._metadata import detach
from jarp_eqx._transforms._program import Program, forbids_fallback
from jarp_eqx._transforms._signatures import name_of
from jarp_eqx._transforms._tracer_text import TracerInText, refuse_tracer_text

_T = TypeVar("_T")


class FallbackWarning(UserWarning):
    """JAX could not trace a callback, so it ran in plain Python.

    It is issued once for each call site. The `fallback` option silences it, or
    raises JAX's error instead.
    """


class MetadataChanged(TypeError):
    """Metadata differs between branches or iterations, so no one program fits."""


# JAX and Python report these with their plain error types, so only the words tell.
_ARRAY_WOULD_DO = {
    "a slice bound is traced": r"[Ss]lice (indices|entries) must \w+ static|islice\(\)",
    "a shape is traced": r"(Shapes must be|expected a sequence of int).*Trace[rd]",
    "a formatted value is traced": r"(format string|invalid literal|string to).*Tracer",
    "a name holds a traced value": r"^KeyError.*Tracer",
    "a bound of an unrolled loop is traced": r"loop bounds are statically known",
}
# These uses refuse a concrete JAX array too, so the Python path passes NumPy scalars.
NEEDS_SCALAR = {
    "a dict key or set item is traced": r"unhashable type: '\w*Tracer'",
    "a static argument is traced": r"(hashable static|__hash__).*Tracer",
    "a repeat count is traced": r"for \*=?:(?=.*Tracer').*'(list|tuple|str)'",
    "an enum's value is traced": r"Tracer\S* is not a valid",
    "a seed is traced": r"SeedSequence expects.*Tracer",
    # Any other `TypeError` that names a tracer's type. Left out are those that a
    # concrete value would cause too, and those that only print one, as `Tracer(...)`.
    "a traced value is used as a Python number": (
        r"^TypeError: (?!unsupported operand|.*(not supported between|not callable))"
        r".*Tracer\b(?![(<])"
    ),
}
_JAX_ERRORS = {
    jax.errors.TracerBoolConversionError: "a traced value is used as a Python bool",
    jax.errors.TracerIntegerConversionError: "a traced value is used as a Python int",
    jax.errors.TracerArrayConversionError: "a traced value is passed to NumPy",
    jax.errors.NonConcreteBooleanIndexError: "a traced mask is used as an index",
}


def _reason(error: BaseException) -> str | None:
    if isinstance(error, jax.errors.UnexpectedTracerError | jax.errors.KeyReuseError):
        return None
    if isinstance(error, TracerInText):
        return "a traced value is formatted into a string"
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        reason = _JAX_ERRORS.get(type(error), "a concrete value is needed")
        return f"{reason} ({type(error).__name__})"
    if isinstance(error, AttributeError) and isinstance(error.obj, jax.core.Tracer):
        with jax.core.eval_context():
            concrete = jnp.zeros(())
        if error.name in dir(concrete):
            return f"a traced value has no .{error.name}"
    elif type(error) in (TypeError, IndexError, KeyError, ValueError):
        for reason, pattern in (_ARRAY_WOULD_DO | NEEDS_SCALAR).items():
            if re.search(pattern, f"{type(error).__name__}: {error}", re.DOTALL):
                return reason
    return None


def _missing_value(
    error: BaseException | None, earlier: BaseException | None
) -> str | None:
    """Say which concrete value JAX lacked, if that is what led to the error.

    NumPy and others raise their own error from JAX's. The chain ends at `earlier`,
    which our caller was already handling.
    """
    seen = {id(earlier)}
    while error is not None and id(error) not in seen:
        if reason := _reason(error):
            return reason
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def cause_of(error: BaseException, earlier: BaseException | None = None) -> str | None:
    """Why this error calls for the Python path, if it does."""
    is_metadata = isinstance(error, MetadataChanged)
    return str(error) if is_metadata else _missing_value(error, earlier)


_warned: weakref.WeakKeyDictionary[types.CodeType, set[tuple[str, int, bool]]] = (
    weakref.WeakKeyDictionary()
)
_lock = threading.RLock()


def _warn(message: str, is_unrolled: bool) -> None:
    frame, level = user_frame()
    site = frame.f_code.co_filename, frame.f_lineno, is_unrolled
    with _lock:
        sites = _warned.setdefault(frame.f_code, set())
        if site not in sites:
            warnings.warn(message, FallbackWarning, stacklevel=level)
            sites.add(site)


def add_note(error: BaseException, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def _final_error(name: str, from_jax: Exception, from_python: Exception) -> Exception:
    earlier = sys.exception()
    is_symbolic = isinstance(from_python, jax.errors.InconclusiveDimensionOperation)
    if not is_symbolic and _missing_value(from_python, earlier) is None:
        if re.search(r"unhashable type: '.*ArrayImpl'", str(from_python)):
            add_note(from_python, "To use an array as a key, write int(x) or x.item().")
        return from_python
    error = from_jax if _missing_value(from_jax, earlier) else from_python
    add_note(
        error,
        f"{name} cannot be traced, since {cause_of(from_jax, earlier)}. Falling back "
        "to Python cannot help, because an outer jit, vmap or other transform traces "
        "the value. Call it outside that transform, or make the callback traceable.",
    )
    return error


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Failure:
    """What tracing a program ran into, for arrays of some shapes and dtypes.

    Attributes:
        cause: Why the call ran in Python, if it did.
        changed: The numbers in modules that a loop's body changes, by leaf position.
    """

    cause: str | None = None
    changed: frozenset[int] = frozenset()


def failure_of(program: Program, arrays: Sequence[object]) -> Failure:
    """Give the record for arrays like these.

    It is the static result of a jitted function. So JAX keeps one for each set of
    shapes, dtypes and settings, and forgets it when it forgets its traces.
    """
    program.failures = program.failures or jax.jit(lambda *_: Failure())
    return program.failures.trace(*arrays).out_info


def with_fallback(
    fn: Callable[..., Any],
    program: Program,
    arrays: Sequence[object],
    in_jax: Callable[[], _T],
    in_python: Callable[[str], _T],
    *,
    is_loop: bool = False,
) -> _T:
    """Return `in_jax()`, or `in_python(cause)` if tracing lacks a concrete value.

    Messages name `fn`. A failure is remembered in `program`, for arrays like these.
    """
    from_jax = from_python = None
    cause = failure_of(program, arrays).cause if program.failures else None
    try:
        if cause is not None:
            try:
                result = _checked(in_python(cause))
            except Exception as error:  # JAX may succeed now, as with other bounds
                from_python, failure_of(program, arrays).cause = error, None
            else:
                _report(fn, cause, is_loop)
                return result
        earlier = sys.exception()
        try:
            return in_jax()
        except Exception as error:
            if (cause := cause_of(error, earlier)) is None:
                raise
            if forbids_fallback():
                note = f"{name_of(fn)} did not run in Python: fallback='raise'."
                add_note(error, note)
                raise
            from_jax = error
        if from_python is None:
            try:
                result = _checked(in_python(cause))
            except Exception as error:
                from_python = error
            else:
                failure_of(program, arrays).cause = cause
                _report(fn, cause, is_loop)
                return result
        raise _final_error(name_of(fn), from_jax, from_python)
    except Exception as error:
        hide_our_frames(error)
        raise
    finally:
        # The errors refer to this frame, and the cycle would hold on to the callbacks.
        del from_jax, from_python


def _checked(result: _T) -> _T:
    refuse_tracer_text(*flatten(result))  # Python too gets an outer transform's tracers
    return result


def _report(fn: Callable[..., Any], cause: str, is_loop: bool) -> None:
    if option("fallback") != "warn":
        return
    message = f"{name_of(fn)} ran in Python, since {cause}."
    if is_unrolled := is_loop and is_staging():
        message += (
            " Under jit that unrolls the loop, so each step adds to the time that "
            f"compiling takes. The usual fix is to {_usual_fix(cause)}."
        )
    _warn(message, is_unrolled)


def _usual_fix(cause: str) -> str:
    if cause.startswith("metadata"):
        return "hold what changes in an array, as a jarp.array() field does"
    if cause.startswith(_JAX_ERRORS[jax.errors.TracerBoolConversionError]):
        return "write jnp.where or jarp.lax.cond in place of `if`"
    return "compute with JAX arrays, as in jnp.asarray(items)[i] for items[i]"


def as_jax_leaf(leaf: object) -> object:
    """A JAX array for a NumPy one, and a copy of metadata that could be changed."""
    if not isinstance(leaf, np.ndarray | np.generic):
        return detach(leaf)
    if leaf.dtype == jax.dtypes.float0:  # JAX, too, leaves these with NumPy
        return leaf
    with jax.core.eval_context():  # it stays concrete under an outer jit
        return jnp.asarray(to_host_array(leaf, "a NumPy operand"))


def as_seen_by_jax(tree: PyTree) -> PyTree:
    """Copy a tree for the Python path: fresh containers, and JAX arrays for NumPy's."""
    leaves, treedef = flatten(tree)
    return treedef.unflatten(map(as_jax_leaf, leaves))
