"""`replace`: a changed copy of a module."""

import dataclasses
from typing import Any, TypeVar

import equinox as eqx
import jax

from jarp_eqx._classes._checks import check_changed_fields
from jarp_eqx._options import option
from jarp_eqx._text import short

_T = TypeVar("_T")


def _run_check_inits(module: Any) -> None:
    for cls in type(module).__mro__:
        check = vars(cls).get("__check_init__")
        if check := getattr(check, "written_by_user", check):
            check(module)


def _passes_check_inits(module: Any) -> bool:
    try:
        _run_check_inits(module)
    except Exception:
        return False
    return True


def _first_element(module: Any) -> Any:
    def first(leaf: Any) -> Any:
        return leaf[0] if eqx.is_array(leaf) and leaf.ndim and len(leaf) else leaf

    return jax.tree.map(first, module)


def _check_invariants(module: Any, original: Any) -> None:
    """Run `__check_init__`, on one element if the original is a batch."""
    try:
        _run_check_inits(module)
    except Exception:
        if _passes_check_inits(original):
            raise
        arrays = filter(eqx.is_array, jax.tree.leaves(original))
        for _ in range(max((array.ndim for array in arrays), default=0)):
            module, original = _first_element(module), _first_element(original)
            if _passes_check_inits(original):
                return _run_check_inits(module)
        raise


def replace(obj: _T, /, **changes: Any) -> _T:
    """Return a copy of an Equinox module with some fields changed.

    Static fields can be changed too. Converters and checks run on the new values;
    `__init__` and `__post_init__` do not. The module may be a batch made by `vmap`.

    Examples:
        >>> layer = eqx.nn.Dropout(0.5)
        >>> jarp.replace(layer, inference=True)
        Dropout(p=0.5, inference=True)
    """
    if not isinstance(obj, eqx.Module):
        raise TypeError(
            f"replace takes an Equinox module, got {short(obj)}. "
            "For a plain dataclass, use dataclasses.replace."
        )
    fields = {field.name: field for field in dataclasses.fields(obj)}  # pyright: ignore[reportArgumentType]
    if unknown := changes.keys() - fields.keys():
        raise TypeError(
            f"{type(obj).__name__} has no field {min(unknown)!r}; "
            f"its fields are {', '.join(fields)}."
        )
    # Cached properties stay behind, since they were computed from the old values.
    state = {k: v for k, v in vars(obj).items() if k in fields or k.startswith("__")}
    for name, value in changes.items():
        convert = fields[name].metadata.get("converter")
        state[name] = value if convert is None else convert(value)
    new = object.__new__(type(obj))
    vars(new).update(state)
    if hasattr(new, "__jarp_kind__") and option("typecheck"):
        check_changed_fields(new, obj, changes)
    _check_invariants(new, obj)
    return new
