"""Short, one-line descriptions of values, for errors and tables."""

import dataclasses
import functools
import inspect
import reprlib
from typing import Any

import equinox as eqx
import jax
import numpy as np


def array_type(array: Any) -> str:
    """Write a dtype and a shape as JAX does: `float32[2,3]`."""
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


class _Short(reprlib.Repr):
    """A repr that never reads an array, and shows no address of a function."""

    def repr1(self, x: Any, level: int) -> str:
        if eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct):
            return array_type(x)
        if isinstance(x, type):
            return x.__qualname__
        if isinstance(x, functools.partial):
            inside = self.repr1((x.func, *x.args, *x.keywords.values()), level)
            return f"partial{inside}"
        if inspect.isroutine(x) or (callable(x) and hasattr(x, "__wrapped__")):
            return f"<function {getattr(x, '__name__', '?').strip('<>')}>"
        if dataclasses.is_dataclass(x):
            shown = [f.name for f in dataclasses.fields(x) if f.repr and level > 0]
            inside = (f"{n}={self.repr1(getattr(x, n, ...), level - 1)}" for n in shown)
            return f"{type(x).__name__}({', '.join(inside)})"
        return super().repr1(x, level)


_WIDTH = 60
_short = _Short()
_short.maxlevel = 3
_short.maxstring = _short.maxother = _WIDTH


def short(value: object) -> str:
    text = " ".join(_short.repr(value).splitlines())
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."


def number(value: object) -> str:
    """A NumPy scalar for a table, with six significant digits at most."""
    plain = value.item() if isinstance(value, np.generic) else value
    return f"{plain:.6g}" if isinstance(plain, float | complex) else str(plain)


def described(value: Any) -> str:
    """A value with its shape or its type, for errors."""
    shape = value.shape if hasattr(type(value), "shape") else None
    detail = f"shape {shape}" if type(shape) is tuple else type(value).__name__
    library = "NumPy " if isinstance(value, np.ndarray | np.generic) else ""
    return f"{library}{short(value)} ({detail})"
