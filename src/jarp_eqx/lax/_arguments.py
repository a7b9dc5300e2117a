"""The checks that run before either path, compiled or Python, is chosen."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Integer, Real, TypeCheckError

from jarp_eqx._text import described
from jarp_eqx._typecheck import Check, checks_are_on, compile_hint
from jarp_eqx.tree._data import NUMBERS

_AnyArray: Any = Array | np.ndarray
_BOOL: Any = Bool[_AnyArray, ""]


class Expect(enum.Enum):
    """What an argument may be: in words for the error, and as a type for the check."""

    FUNCTION = "a function", Callable
    BOOL = "a boolean scalar", _BOOL
    REAL = "a boolean or real scalar", _BOOL | Real[_AnyArray, ""]
    INTEGER = "an integer scalar", Integer[_AnyArray, ""]
    MASK = "a boolean scalar or array", Bool[_AnyArray, "..."]
    MASKS = "a list of conditions or a boolean array", Bool[_AnyArray, "_ ..."]

    @functools.cached_property
    def check(self) -> Check:
        return compile_hint(self.value[1])


def refuse(subject: str, value: object, expected: str) -> TypeCheckError:
    return TypeCheckError(f"{subject}: expected {expected}, got {described(value)}.")


def require(subject: str, value: object, expect: Expect) -> None:
    if checks_are_on() and expect.check(_with_dtype(value)):
        raise refuse(subject, value, expect.value[0])


def _with_dtype(value: Any) -> object:
    """As an array, `True` no longer passes for an integer; a symbolic length does."""
    if isinstance(value, (*NUMBERS, np.generic)):
        return np.asarray(value)
    return np.zeros((), int) if jax.export.is_symbolic_dim(value) else value


def untraced(option: Any) -> Any:
    """Keep an option that came as a NumPy or JAX scalar from being traced."""
    return option.item() if eqx.is_array(option) else option
