"""The checks of predicates, indices, bounds and callbacks."""

import enum
from typing import Any

import jax
import numpy as np
from jaxtyping import TypeCheckError

from jarp_eqx._partition._arrays import NUMBERS, kind_rank
from jarp_eqx._partition._skeleton import ARRAY_TYPES
from jarp_eqx._text import described
from jarp_eqx._typecheck import checks_are_on

_BOOL, _INTEGER, _FLOAT = range(3)  # as `kind_rank` numbers them
_ANY_NDIM = range(65)


class Expect(enum.Enum):
    """What an argument may be: in words, by kind of dtype, and by number of axes."""

    FUNCTION = "a function", (), ()
    BOOL = "a boolean scalar", (_BOOL,), (0,)
    REAL = "a boolean or real scalar", (_BOOL, _INTEGER, _FLOAT), (0,)
    INTEGER = "an integer scalar", (_INTEGER,), (0,)
    MASK = "a boolean scalar or array", (_BOOL,), _ANY_NDIM
    MASKS = "a list of conditions or a boolean array", (_BOOL,), _ANY_NDIM[1:]


def refuse(subject: str, value: object, expected: str) -> TypeCheckError:
    return TypeCheckError(f"{subject}: expected {expected}, got {described(value)}.")


def require(subject: str, value: object, expect: Expect) -> None:
    if not _fits(value, expect) and checks_are_on():
        raise refuse(subject, value, expect.value[0])


def _fits(value: Any, expect: Expect) -> bool:
    if expect is Expect.FUNCTION:
        return callable(value)
    _, kinds, ndims = expect.value
    if type(value) is int or jax.export.is_symbolic_dim(value):
        return _INTEGER in kinds and 0 in ndims
    if isinstance(value, NUMBERS):
        value = np.asarray(value)
    is_array = isinstance(value, ARRAY_TYPES)
    return is_array and kind_rank(value.dtype) in kinds and value.ndim in ndims
