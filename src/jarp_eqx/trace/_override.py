"""`override`: swap the implementation of a composite."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax.core
import numpy as np

from jarp_eqx._core._arrays import is_numeric
from jarp_eqx._core._contexts import overrides
from jarp_eqx._core._skeleton import split
from jarp_eqx._text import array_type, described
from jarp_eqx._transforms._composite import Override, check_name
from jarp_eqx._transforms._program import find_program
from jarp_eqx.trace._blocks import block


def _digest(array: jax.Array) -> Hashable:
    if isinstance(array, jax.core.Tracer) or not is_numeric(array.dtype):
        return object()
    return array_type(array), hashlib.sha256(np.asarray(array).tobytes()).digest()


@block
def override(name: str, fn: Callable[..., Any]) -> Iterator[None]:
    """Run `fn` in place of the [`composite`][jarp_eqx.composite] called `name`.

    This reaches functions that are already compiled. Inside `fn`, the composite
    means what it did before the block.

    Examples:
        >>> square = jarp.composite(jnp.square, name="demo.square")
        >>> f = jax.jit(lambda x: square(x) + 1)
        >>> with jarp.trace.override("demo.square", lambda x: -square(x)):
        ...     print(f(3))
        -8
        >>> print(f(3))
        10
    """
    check_name(name)
    if not callable(fn):
        raise TypeError(f"override takes a function, got {described(fn)}.")
    arrays, skeleton = split(fn)
    # The arrays of a module are built into the programs, so their contents count.
    contents = tuple(map(_digest, arrays))
    # The same function gets the same token, and so the programs compiled for it before.
    token = find_program(skeleton, (override, contents), object).compiled
    replacement = Override(name, token, fn)
    try:
        with overrides((*overrides.value, replacement)):
            yield
    finally:
        replacement.fn = None  # JAX's caches keep the replacement as part of a key
