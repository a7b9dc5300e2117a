"""The values that we do not look into: jaxtyping or beartype judges them."""

import typing
import warnings

import equinox as eqx

from jarp_eqx._typecheck._annotations import Hint
from jarp_eqx._typecheck._axes import Axes, Walk
from jarp_eqx._typecheck._mismatch import Mismatch


def accept(value: object, path: str, axes: Axes) -> None:
    """The walk of an annotation that says nothing that can be checked."""


def _is_array_like(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def array_walk(hint: Hint) -> Walk:
    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        try:
            reason = axes.match(hint, value, path)
        except AttributeError:
            if not isinstance(value, eqx.Module) or _is_array_like(value):
                raise
            name = type(value).__name__
            fix = f"For a batch of modules, write jarp.Batch[{name}, {hint.dim_str!r}]."
            return Mismatch(path, hint, value, f"{name} is not an array", fix)
        if not reason:
            return None
        return Mismatch(path, hint, value, reason, is_array=eqx.is_array(value))

    return walk


def beartype_walk(hint: Hint) -> Walk:
    # Importing beartype is slow, so it waits for the first check.
    from beartype import BeartypeConf
    from beartype.door import is_bearable
    from beartype.roar import BeartypeException

    conf, known = BeartypeConf(is_pep484_tower=True), hint
    if typing.get_origin(hint) is type and typing.get_args(hint):
        # beartype knows `type[A]` by its text, and would keep the first class named A.
        known = typing.Type[typing.get_args(hint)]  # noqa: UP006

    try:
        # beartype warns about older spellings of a hint when it first sees them.
        with warnings.catch_warnings(action="ignore"):
            is_bearable(None, known, conf=conf)
    except BeartypeException:  # a hint that it cannot check, such as a protocol
        return accept
    except Exception:  # a user's validator, which did not expect our `None`
        pass

    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        fits = type(value) is hint or is_bearable(value, known, conf=conf)
        return None if fits else Mismatch(path, hint, value)

    return walk
