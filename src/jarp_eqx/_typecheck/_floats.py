"""Whether a field's annotation asks for floats, so that a typed `50` can become one."""

import contextlib
import typing
from collections.abc import Iterator

import jaxtyping

from jarp_eqx._typecheck._annotations import Hint, Namespace, annotations_of


def _dtype_names(hint: Hint, seen: set[int]) -> Iterator[str]:
    """The dtypes that the array types anywhere in a hint accept; "int" for any."""
    if id(hint) in seen:  # an alias may refer to itself
        return
    seen.add(id(hint))
    if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray):
        yield from (
            map(str, hint.dtypes) if isinstance(hint.dtypes, tuple | list) else ["int"]
        )
    elif hint is jaxtyping.Array:
        yield "int"
    elif hasattr(type(hint), "__value__"):  # made by a `type` statement
        yield from _dtype_names(hint.__value__, seen)
    for argument in typing.get_args(hint):
        yield from _dtype_names(argument, seen)


def wants_floats(owner: type, name: str) -> bool:
    # A plain Equinox module is not checked, and may have any annotation at all.
    with contextlib.suppress(Exception):
        hint = Namespace.of_field(owner, name).resolve(annotations_of(owner)[name])
        names = " ".join(_dtype_names(hint, set()))
        return "float" in names and "int" not in names
    return False
