"""The checks that run before either path, compiled or Python, is chosen."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Integer, Real, TypeCheckError

from jarp_eqx._options import option
from jarp_eqx._text import described
from jarp_eqx._typecheck import Check, compile_hint
from jarp_eqx.tree._data import NUMBERS

_AnyArray: Any = Array | np.ndarray
_BOOL: Any = Bool[_AnyArray, ""]


class Expect(enum.Enum):
    """What an argument may be: in words for the error, and as a type for the check."""

    FUNCTION = "a function", Callable
    BOOL = "a boolean scalar", _BOOL
    PREDICATE = "a boolean or real scalar", _BOOL | Real[_AnyArray, ""]
    INTEGER = "an integer scalar", Integer[_AnyArray, ""]
    MASK = "a boolean scalar or array", Bool[_AnyArray, "..."]
    MASKS = "a list of conditions or a boolean array", Bool[_AnyArray, "_ ..."]

    @functools.cached_property
    def check(self) -> Check:
        return compile_hint(self.value[1])


def refuse(subject: str, value: object, expected: str) -> TypeCheckError:
    return TypeCheckError(f"{subject}: expected {expected}, got {described(value)}.")


def require(subject: str, value: object, expect: Expect) -> None:
    if option("typecheck"):
        # As an array, `True` has a dtype and no longer passes for an integer.
        is_scalar = isinstance(value, (*NUMBERS, np.generic))
        if expect.check(np.asarray(value) if is_scalar else value):
            raise refuse(subject, value, expect.value[0])
