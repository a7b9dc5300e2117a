"""The checks of a module that is new, and of a copy that has changed fields."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.core
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._classes._conversion import Converter, converters_of
from jarp_eqx._classes._storage import copy_with, refuse_arrays
from jarp_eqx._constraints._bounds import find_outside
from jarp_eqx._partition._arrays import (
    eager_if_concrete,
    flatten,
    is_shaped,
    is_sparse,
    one_member,
)
from jarp_eqx._partition._metadata import Box
from jarp_eqx._partition._skeleton import module_fields
from jarp_eqx._paths._parts import hidden_fields
from jarp_eqx._text import array_type, entry_name, noting
from jarp_eqx._typecheck import Mismatch, checks_are_on, fields_of, on_one_member


def add_checks(owner: type) -> None:
    """Let our checks run before a class's `__check_init__`, unless they do already.

    After the converters, Equinox calls that method of each base, most derived first.
    """
    own = vars(owner).get("__check_init__")
    if hasattr(own, "written_by_user"):
        return

    def __check_init__(self: eqx.Module) -> None:
        if _first_with_checks(type(self)) is owner:
            _check_new_module(self)
        if own is not None:
            own(self)

    __check_init__.written_by_user = own  # pyright: ignore[reportFunctionMemberAccess]
    owner.__check_init__ = __check_init__  # pyright: ignore[reportAttributeAccessIssue]


def _first_with_checks(cls: type) -> type | None:
    for base in cls.__mro__:
        if hasattr(vars(base).get("__check_init__"), "written_by_user"):
            return base
    return None


def _has_checked_annotations(module: eqx.Module) -> bool:
    return hasattr(type(module), "__jarp_kind__") and checks_are_on()


def _check_new_module(module: Any) -> None:
    for name, converter in converters_of(type(module)).items():
        stated = module.__dataclass_fields__[name].metadata.get("converter")
        if not isinstance(stated, Converter):  # an inherited marker, unknown to Equinox
            vars(module)[name] = converter.give_role(getattr(module, name))
    names = module_fields(type(module))
    _check_values(module, names)
    # The first check is quick, but refuses a `ShapeDtypeStruct`. The second allows one.
    if _has_checked_annotations(module) and _mismatch(module, names):
        _require(_member_mismatch(module, dict.fromkeys(names, 0)))


def check_changed_module(
    module: eqx.Module, original: eqx.Module, changed: Collection[str]
) -> None:
    """Check a copy of `original`, which its annotations may show to be a batch."""
    _check_values(module, changed)
    batch_shape = ()
    if _has_checked_annotations(module):
        batch_shape = _check_annotations(module, original, changed)
    elif _invariants(type(module)):
        batch_shape = _batch_shape(module, original, _unchecked_depths(original))
    if batch_shape:
        _check_members(module, batch_shape)
    else:
        _run_invariants(module)


def _check_values(module: eqx.Module, names: Collection[str]) -> None:
    """Refuse an array in one of Equinox's static fields, and a value out of bounds."""
    cls, bounded = type(module), []
    is_static, converters = module_fields(cls), converters_of(cls)
    for name in names:
        converter = converters.get(name)
        if converter is None and is_static[name]:  # a marker's box has checked its own
            refuse_arrays(getattr(module, name), f"{cls.__name__}.{name}")
        elif converter is not None and converter.bounds is not None:
            for leaf in flatten(getattr(module, name), is_sparse)[0]:
                values = leaf.data if is_sparse(leaf) else leaf
                bounded.append((converter.bounds, values, f"{cls.__name__}.{name}"))
    for bounds, value, subject in find_outside(bounded) if bounded else ():
        if subject.rpartition(".")[2] not in hidden_fields(cls):
            raise bounds.refusal(value, subject)
        raise ValueError(
            f"{subject} has a hidden value that is outside its bounds {bounds}. Pass a "
            "value inside them, or widen them."
        )


# Annotations


def _require(mismatch: Mismatch | None) -> None:
    if mismatch:
        raise mismatch.error()


def _mismatch(module: eqx.Module, names: Collection[str]) -> Mismatch | None:
    state, values = vars(module), {}  # quicker than reading each field
    for name in names:
        value = state[name] if name in state else getattr(module, name)
        values[name] = value.value if isinstance(value, Box) else value
    return fields_of(type(module)).mismatch(module, values)


def _arrays(module: eqx.Module, name: str) -> list[Any]:
    is_static = module_fields(type(module))[name]
    stored = None if is_static else vars(module).get(name)
    return list(filter(is_shaped, flatten(stored)[0]))


def _member_mismatch(module: eqx.Module, depths: Mapping[str, int]) -> Mismatch | None:
    """Check some fields, each without its first `depths[name]` axes."""
    data = {name: vars(module)[name] for name in depths if _arrays(module, name)}

    def check(*members: PyTree) -> Mismatch | None:
        member = copy_with(module, dict(zip(data, members, strict=True)))
        return _mismatch(member, depths)

    return on_one_member(check, list(data.values()), map(depths.__getitem__, data))


def _batch_depth(module: eqx.Module, name: str) -> int | None:
    """How many axes `vmap` put in front of a field; `None` if no count explains it."""
    rank = min((len(array.shape) for array in _arrays(module, name)), default=0)
    fitting = (d for d in range(rank + 1) if not _member_mismatch(module, {name: d}))
    return next(fitting, None) if _mismatch(module, [name]) else 0


def _unchecked_depths(module: eqx.Module) -> dict[str, int | None]:
    """The `_batch_depth` of each field, where we do not enforce the annotations."""
    names = [name for name in module_fields(type(module)) if _arrays(module, name)]
    try:
        return {name: _batch_depth(module, name) for name in names}
    except Exception:  # a plain Equinox module may have any annotation at all
        return {}


def _check_annotations(
    module: eqx.Module, original: eqx.Module, changed: Collection[str]
) -> tuple[int, ...]:
    """Check a changed copy, and give the sizes of its batch axes, if it has any.

    This allows for what transforms did to the original: `vmap` adds axes, and
    `eqx.partition` or `jax.tree.map` may put anything in a field.
    """
    # Metadata that has not changed was checked before, and binds no axis.
    state = vars(module)
    data = (n for n in module_fields(type(module)) if not isinstance(state.get(n), Box))
    # The changed fields come last, so that an error about an axis names one of them.
    names = [*(name for name in data if name not in changed), *changed]
    if not _mismatch(module, names):
        return ()
    old = {name: _batch_depth(original, name) for name in names}
    batch_shape = _batch_shape(module, original, old)
    depth = max(depth or 0 for depth in old.values())
    for name in changed:
        if old[name] is None or not _arrays(original, name):
            old[name] = depth
    _require(_member_mismatch(module, {n: d for n, d in old.items() if d is not None}))
    return batch_shape


def _batch_shape(
    module: eqx.Module, original: eqx.Module, depths: Mapping[str, int | None]
) -> tuple[int, ...]:
    """The leading axes of the fields that had those of the original batch.

    `depths` has the `_batch_depth` of the original's fields.
    """
    if not any(depths.values()):
        return ()
    deepest = max(depths, key=lambda name: depths[name] or 0)
    depth = depths[deepest] or 0
    old_shape = _arrays(original, deepest)[0].shape[:depth]
    batched = [
        (name, array)
        for name in module_fields(type(module))
        if all(x.shape[:depth] == old_shape for x in _arrays(original, name))
        for array in _arrays(module, name)
    ]
    for name, array in batched:
        first_name, first = batched[0]
        if array.shape[:depth] != first.shape[:depth]:
            raise ValueError(
                f"This {type(module).__name__} is a batch, so its arrays need the same "
                f"leading axes, but {first_name} is {array_type(first)} and {name} is "
                f"{array_type(array)}. Give each field one value for each member."
            )
    return batched[0][1].shape[:depth] if batched else ()


# The user's `__check_init__`


@functools.lru_cache(maxsize=1024)
def _invariants(cls: type) -> list[Callable[[eqx.Module], None]]:
    methods = (vars(base).get("__check_init__") for base in cls.__mro__)
    written = (getattr(method, "written_by_user", method) for method in methods)
    return list(filter(None, written))


def _run_invariants(module: eqx.Module) -> None:
    for check in _invariants(type(module)):
        check(module)


def _member(batch: PyTree, index: tuple[int, ...], shape: tuple[int, ...]) -> PyTree:
    """One member of a batch. Arrays without the batch's leading axes are shared."""

    def entry(leaf: Any) -> object:
        if not is_shaped(leaf) or leaf.shape[: len(shape)] != shape:
            return leaf
        with eager_if_concrete(leaf):
            return leaf[index] if eqx.is_array(leaf) else one_member(leaf, len(shape))

    return jax.tree.map(entry, batch) if index else batch


def _check_members(batch: eqx.Module, shape: tuple[int, ...]) -> None:
    arrays = filter(eqx.is_array, jax.tree.leaves(batch))
    is_traced = all(isinstance(array, jax.core.Tracer) for array in arrays)
    for index in np.ndindex(shape) if _invariants(type(batch)) else ():
        with noting(f"That is {entry_name('member', index)} of the batch."):
            _run_invariants(_member(batch, index, shape))
        if is_traced:  # without values to look at, the members are all alike
            return
