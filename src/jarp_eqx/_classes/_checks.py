"""Check a module's fields when it is built, and when a copy of it is changed."""

from collections.abc import Mapping

import equinox as eqx

from jarp_eqx._typecheck import Mismatch, checks_are_on, fields_of, on_tracers
from jarp_eqx.tree._data import abstract, flatten, is_shaped
from jarp_eqx.tree._metadata import Box


def _values(module: eqx.Module) -> dict[str, object]:
    state, values = vars(module), {}  # quicker than reading each field
    for name in fields_of(type(module)).walks:
        value = state[name] if name in state else getattr(module, name)
        values[name] = value.value if isinstance(value, Box) else value
    return values


def _mismatch(module: eqx.Module, values: Mapping[str, object]) -> Mismatch | None:
    return fields_of(type(module)).mismatch(module, values)


def _member_mismatch(
    module: eqx.Module, values: Mapping[str, object], depths: Mapping[str, int]
) -> Mismatch | None:
    """Check fields less `depths[name]` leading axes, and shape structs as arrays."""
    leaves, spans = [], {}
    for name, value in values.items():
        own, treedef = flatten(value)
        if any(map(is_shaped, own)):
            spans[name] = treedef, slice(len(leaves), len(leaves) + len(own))
            depth = depths.get(name, 0)
            leaves += [
                abstract(x).update(shape=x.shape[depth:])
                if depth and is_shaped(x)
                else x
                for x in own
            ]

    def check(traced: list[object]) -> Mismatch | None:
        members = {n: tree.unflatten(traced[span]) for n, (tree, span) in spans.items()}
        return _mismatch(module, {**values, **members})

    return on_tracers(check, leaves)


def _fits(module: eqx.Module, name: str, depth: int) -> bool:
    return not _member_mismatch(module, {name: getattr(module, name)}, {name: depth})


def _batch_depth(module: eqx.Module, name: str) -> int | None:
    """How many axes `vmap` put in front of a field; `None` if no count explains it."""
    value = getattr(module, name)
    if not _mismatch(module, {name: value}):
        return 0
    ranks = [len(leaf.shape) for leaf in flatten(value)[0] if is_shaped(leaf)]
    depths = range(min(ranks, default=0) + 1)
    return next((depth for depth in depths if _fits(module, name, depth)), None)


def check_fields(module: eqx.Module) -> None:
    """Check a new module."""
    if not checks_are_on():
        return
    values = _values(module)
    if _mismatch(module, values) and (found := _member_mismatch(module, values, {})):
        raise found.error()


def check_changed_fields(
    module: eqx.Module, original: eqx.Module, changed: Mapping[str, object]
) -> None:
    """Check a changed copy, allowing for what transforms did to the original.

    `vmap` adds axes, and `eqx.partition` or `jax.tree.map` may put anything in a
    field. A new value may have the batch axes of the old one, or none.
    """
    if not checks_are_on():
        return
    values = _values(module)
    if not _mismatch(module, values):
        return
    depths = {name: _batch_depth(original, name) for name in values}
    kept = {n: d for n, d in depths.items() if n not in changed and d is not None}
    deepest = max((depth or 0 for depth in depths.values()), default=0)
    for name in changed:
        old = depths[name]
        has_arrays = any(map(is_shaped, flatten(getattr(original, name))[0]))
        depth = old if old is not None and has_arrays else deepest
        kept[name] = 0 if depth and _fits(module, name, 0) else depth
    # The changed fields come last, so that a clash of axes is laid at their door.
    if found := _member_mismatch(module, {name: values[name] for name in kept}, kept):
        raise found.error()
