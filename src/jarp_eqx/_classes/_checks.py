"""The checks of a module that is new, and of a copy that has changed fields."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._classes._conversion import Converter, converters_of
from jarp_eqx._classes._storage import refuse_arrays
from jarp_eqx._core._arrays import (
    eager_if_concrete,
    flatten,
    is_concrete,
    is_shaped,
    is_sparse,
    one_member,
)
from jarp_eqx._core._bounds import check_bounds, find_outside
from jarp_eqx._core._metadata import Box
from jarp_eqx._core._paths import (
    constrains_a_field,
    declared_by,
    hidden_fields,
)
from jarp_eqx._core._skeleton import module_fields
from jarp_eqx._text import array_type, entry_name
from jarp_eqx._typecheck import Mismatch, checks_are_on, fields_of, on_tracers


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


def _is_ours(module: eqx.Module) -> bool:
    """Whether this is a `jarp.Module`, whose annotations are checked."""
    return hasattr(type(module), "__jarp_kind__")


def _check_new_module(module: Any) -> None:
    for name, converter in converters_of(type(module)).items():
        stated = module.__dataclass_fields__[name].metadata.get("converter")
        if not isinstance(stated, Converter):  # an inherited marker, unknown to Equinox
            vars(module)[name] = converter.give_role(getattr(module, name))
    _check_values(module, module_fields(type(module)))
    if not (_is_ours(module) and checks_are_on()):
        return
    values = _values(module)
    # The first check is the quick one, which takes no `ShapeDtypeStruct` for an array.
    if _mismatch(module, values):
        mismatch = _member_mismatch(module, values, {})
        if mismatch:
            raise mismatch.error()


def check_changed_module(
    module: eqx.Module, original: eqx.Module, changed: Collection[str]
) -> None:
    """Check a copy of `original`, which may be a batch that `vmap` made."""
    _check_values(module, changed)
    batch_shape = ()
    if _is_ours(module) and checks_are_on():
        batch_shape = _check_annotations(module, original, changed)
    if not _invariants(type(module)):
        return
    if batch_shape:
        _check_members(module, batch_shape)
    else:
        _check_invariants(module, original)


# Static fields and bounds


def _check_values(module: eqx.Module, names: Collection[str]) -> None:
    cls = type(module)
    is_static, marked = module_fields(cls), declared_by(cls)
    for name in names:
        if is_static[name] and name not in marked:  # a marker's box has checked its own
            refuse_arrays(getattr(module, name), f"{cls.__name__}.{name}")
    if constrains_a_field(cls):
        _check_bounds(module, names)


def _check_bounds(module: eqx.Module, names: Collection[str]) -> None:
    cls, shown, hidden = type(module), [], []
    for name, declared in declared_by(cls).items():
        if declared.bounds is None or name not in names:
            continue
        items = hidden if name in hidden_fields(cls) else shown
        for leaf in flatten(getattr(module, name), is_sparse)[0]:
            values = leaf.data if is_sparse(leaf) else leaf
            items.append((declared.bounds, values, f"{cls.__name__}.{name}"))
    check_bounds(shown)
    for bounds, _, subject in find_outside(hidden):
        raise ValueError(
            f"{subject} has a hidden value that is outside its bounds {bounds}. Pass a "
            "value inside them, or widen them."
        )


# Annotations


def _values(module: eqx.Module) -> dict[str, object]:
    state, values = vars(module), {}  # quicker than reading each field
    for name in module_fields(type(module)):
        value = state[name] if name in state else getattr(module, name)
        values[name] = value.value if isinstance(value, Box) else value
    return values


def _arrays(tree: PyTree) -> list[Any]:
    return list(filter(is_shaped, flatten(tree)[0]))


def _mismatch(module: eqx.Module, values: Mapping[str, object]) -> Mismatch | None:
    return fields_of(type(module)).mismatch(module, values)


def _member_mismatch(
    module: eqx.Module, values: Mapping[str, object], depths: Mapping[str, int]
) -> Mismatch | None:
    """Check each field without its first `depths[name]` axes."""
    leaves, spans = [], {}
    for name, value in values.items():
        own, treedef = flatten(value)
        if any(map(is_shaped, own)):
            spans[name] = treedef, slice(len(leaves), len(leaves) + len(own))
            leaves += [one_member(leaf, depths.get(name, 0)) for leaf in own]

    def check(traced: list[object]) -> Mismatch | None:
        members = dict(values)
        for name, (treedef, span) in spans.items():
            members[name] = treedef.unflatten(traced[span])
        return _mismatch(module, members)

    return on_tracers(check, leaves)


def _batch_depth(module: eqx.Module, name: str) -> int | None:
    """How many axes `vmap` put in front of a field; `None` if no count explains it."""
    value = getattr(module, name)
    if not _mismatch(module, {name: value}):
        return 0
    rank = min((len(array.shape) for array in _arrays(value)), default=0)
    for depth in range(rank + 1):
        if not _member_mismatch(module, {name: value}, {name: depth}):
            return depth
    return None


def _check_annotations(
    module: eqx.Module, original: eqx.Module, changed: Collection[str]
) -> tuple[int, ...]:
    """Check a changed copy, and give the sizes of its batch axes, if it has any.

    This allows for what transforms did to the original: `vmap` adds axes, and
    `eqx.partition` or `jax.tree.map` may put anything in a field.
    """
    state, values = vars(module), _values(module)
    # Metadata that has not changed was checked before, and binds no axis.
    unchanged = [
        name
        for name in values
        if name not in changed and not isinstance(state.get(name), Box)
    ]
    # The changed fields come last, so that a clash of axes is laid at their door.
    values = {name: values[name] for name in (*unchanged, *changed)}
    if not _mismatch(module, values):
        return ()
    old_depths = {name: _batch_depth(original, name) for name in values}
    deepest = max(values, key=lambda name: old_depths[name] or 0)
    depth, depths = old_depths[deepest] or 0, {}
    for name, old in old_depths.items():
        if name in changed and (old is None or not _arrays(getattr(original, name))):
            depths[name] = depth
        elif old is not None:
            depths[name] = old
    batch_shape = ()
    if depth:
        old_shape = _arrays(getattr(original, deepest))[0].shape[:depth]
        batch_shape = _batch_shape(module, original, depths, old_shape)
    mismatch = _member_mismatch(module, {name: values[name] for name in depths}, depths)
    if mismatch:
        raise mismatch.error()
    return batch_shape


def _batch_shape(
    module: eqx.Module,
    original: eqx.Module,
    names: Iterable[str],
    shape: tuple[int, ...],
) -> tuple[int, ...]:
    """The leading axes of the fields that had the `shape` of the original batch."""
    owner, depth = type(module).__name__, len(shape)
    batched = [
        (name, array)
        for name in names
        if all(x.shape[:depth] == shape for x in _arrays(getattr(original, name)))
        for array in _arrays(getattr(module, name))
    ]
    if not batched:
        return ()
    first_name, first = batched[0]
    for name, array in batched:
        if array.shape[:depth] != first.shape[:depth]:
            raise ValueError(
                f"This {owner} is a batch, so its arrays need the same leading axes, "
                f"but {first_name} is {array_type(first)} and {name} is "
                f"{array_type(array)}. Give each field one value for each member."
            )
    return first.shape[:depth]


# The user's `__check_init__`


@functools.lru_cache(maxsize=1024)
def _invariants(cls: type) -> list[Any]:
    methods = (vars(base).get("__check_init__") for base in cls.__mro__)
    written = (getattr(method, "written_by_user", method) for method in methods)
    return list(filter(None, written))


def _member(batch: PyTree, index: tuple[int, ...], shape: tuple[int, ...]) -> PyTree:
    """One member of a batch. Arrays without the batch's leading axes are shared."""

    def entry(leaf: Any) -> object:
        if not is_shaped(leaf) or leaf.shape[: len(shape)] != shape:
            return leaf
        if not eqx.is_array(leaf):
            return one_member(leaf, len(shape))
        with eager_if_concrete(leaf):
            return leaf[index]

    return jax.tree.map(entry, batch) if index else batch


def _check_members(batch: eqx.Module, shape: tuple[int, ...]) -> None:
    # Without values to look at, the members are all alike.
    has_values = any(
        is_concrete(x) or isinstance(x, np.ndarray) for x in _arrays(batch)
    )
    for index in itertools.islice(np.ndindex(shape), None if has_values else 1):
        try:
            _run_invariants(_member(batch, index, shape))
        except Exception as error:
            error.add_note(f"That is {entry_name('member', index)} of the batch.")
            raise


def _run_invariants(module: eqx.Module) -> None:
    for check in _invariants(type(module)):
        check(module)


def _depth_that_passes(module: eqx.Module) -> int | None:
    """How many leading axes must go before the first member passes its checks."""
    shape = min((x.shape for x in _arrays(module)), key=len, default=())
    for depth in range(len(shape) + 1):
        with contextlib.suppress(Exception):
            _run_invariants(_member(module, (0,) * depth, shape[:depth]))
            return depth
    return None


def _check_invariants(module: eqx.Module, original: eqx.Module) -> None:
    """Run `__check_init__`, where no annotation shows whether this is a batch."""
    try:
        return _run_invariants(module)
    except Exception:
        # An original that passes only member by member is one.
        depth = _depth_that_passes(original)
        if not depth:
            raise
    shape = _arrays(original)[0].shape[:depth]
    names = module_fields(type(module))
    _check_members(module, _batch_shape(module, original, names, shape))
