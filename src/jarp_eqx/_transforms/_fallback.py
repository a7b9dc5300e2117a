"""The one policy for running in Python what JAX cannot trace."""

import re
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jarp_eqx._options import option
from jarp_eqx._transforms._program import Program, note_fallback
from jarp_eqx.tree._data import flatten, to_host_array
from jarp_eqx.tree._metadata import detach

_MAX_FAILURES = 64


class FallbackWarning(UserWarning):
    """JAX could not trace a callback, so it ran in plain Python.

    It is issued once for each call site. The `fallback` option silences it, or
    raises JAX's error instead.
    """


class MetadataChanged(TypeError):
    """Metadata differs between branches or iterations, so no one program fits."""


# JAX and Python report these with their plain error types.
_PLAIN_ERRORS = {
    "a slice bound is traced": r"[Ss]lice (indices|entries) must (have|be) static",
    "a shape is traced": r"(?s)(Shapes must be|expected a sequence of int).*Trace[rd]",
    "a dict key or set item is traced": r"unhashable type: '\w*Tracer'",
    "a static argument is traced": r"(?s)(Non-hashable static|have __hash__).*Tracer",
    "a repeat count is traced": r"\*: '(list|tuple|str)' and '\w*Tracer'",
    "a formatted value is traced": r"(format string passed to|required, not) \w*Tracer",
}
_JAX_ERRORS = {
    jax.errors.TracerBoolConversionError: "a traced value is used as a Python bool",
    jax.errors.TracerIntegerConversionError: "a traced value is used as a Python int",
    jax.errors.TracerArrayConversionError: "a traced value is passed to NumPy",
    jax.errors.NonConcreteBooleanIndexError: "a traced mask is used as an index",
}


def _missing_value(error: BaseException) -> str | None:
    """Say which concrete value JAX lacked, if that is what the error is about."""
    if isinstance(error, jax.errors.UnexpectedTracerError | jax.errors.KeyReuseError):
        return None
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        reason = _JAX_ERRORS.get(type(error), "a concrete value is needed")
        return f"{reason} ({type(error).__name__})"
    if type(error) in (TypeError, IndexError, ValueError):
        for reason, pattern in _PLAIN_ERRORS.items():
            if re.search(pattern, str(error)):
                return reason
    return None


def _cause(error: BaseException) -> str | None:
    return str(error) if isinstance(error, MetadataChanged) else _missing_value(error)


_LIBRARIES = ("jarp_eqx.", "jax.", "equinox.", "jaxtyping.")
_warned: weakref.WeakKeyDictionary[types.CodeType, set[tuple[str, int]]] = (
    weakref.WeakKeyDictionary()
)
_lock = threading.RLock()


def _warn(name: str, cause: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    site = frame.f_code.co_filename, frame.f_lineno
    with _lock:
        sites = _warned.setdefault(frame.f_code, set())
        if site not in sites:
            message = f"{name} ran in Python, since {cause}."
            warnings.warn(message, FallbackWarning, stacklevel=level)
            sites.add(site)


def _types_of(arrays: Sequence[Any]) -> Hashable:
    return tuple(map(jax.typeof, arrays))


def _add_note(error: BaseException, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def _final_error(name: str, from_jax: Exception, from_python: Exception) -> Exception:
    if _missing_value(from_python) is None:
        if re.search(r"unhashable type: '.*ArrayImpl'", str(from_python)):
            _add_note(
                from_python, "To use an array as a key, write int(x) or x.item()."
            )
        return from_python
    error = from_jax if _missing_value(from_jax) else from_python
    _add_note(
        error,
        f"{name} cannot be traced, since {_cause(from_jax)}. Falling back to Python "
        "cannot help, because an outer jit, vmap or other transform traces the "
        "value. Call it outside that transform, or make the callback traceable.",
    )
    return error


def _remember(program: Program, arrays: Sequence[Any], cause: str) -> None:
    if len(program.failures) >= _MAX_FAILURES:
        program.failures.clear()
    program.failures[_types_of(arrays)] = cause


def _report(name: str, cause: str, result: Any) -> Any:
    note_fallback()
    if option("fallback") == "warn":
        _warn(name, cause)
    return result


def with_fallback(
    name: str,
    program: Program,
    arrays: Sequence[Any],
    in_jax: Callable[[], Any],
    in_python: Callable[[], Any],
) -> Any:
    """Return `in_jax()`, or `in_python()` if tracing lacks a concrete value."""
    from_jax = from_python = None
    try:
        if program.failures and option("fallback") != "raise":
            key = _types_of(arrays)
            if cause := program.failures.get(key):
                try:
                    result = in_python()
                except Exception as error:  # the memory may be stale, so ask JAX
                    from_python = error
                    program.failures.pop(key, None)
                else:
                    return _report(name, cause, result)
        try:
            return in_jax()
        except Exception as error:
            if (cause := _cause(error)) is None:
                raise
            if option("fallback") == "raise":
                _add_note(error, f"{name} did not run in Python: fallback='raise'.")
                raise
            from_jax = error
        if from_python is None:
            try:
                result = in_python()
            except Exception as error:
                from_python = error
            else:
                _remember(program, arrays, cause)
                return _report(name, cause, result)
        raise _final_error(name, from_jax, from_python)
    finally:
        # The errors refer to this frame, and the cycle would hold on to the callbacks.
        del from_jax, from_python


def as_seen_by_jax(tree: Any) -> Any:
    """Copy a tree for the Python path: fresh containers, and JAX arrays for NumPy's."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic):
            return detach(leaf)
        with jax.core.eval_context():  # it stays concrete under an outer jit
            return jnp.asarray(to_host_array(leaf, "a NumPy operand"))

    leaves, treedef = flatten(tree)
    return treedef.unflatten(map(convert, leaves))
