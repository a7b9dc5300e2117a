"""Check a module's fields against their annotations."""

import dataclasses
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jaxtyping

from jarp_eqx._typecheck import (
    Check,
    Mismatch,
    compile_annotation,
    mismatch_in_own_scope,
)
from jarp_eqx.tree._data import abstract, flatten, is_shaped
from jarp_eqx.tree._metadata import Box

Found = tuple[str, Mismatch] | None


class _FieldChecks(NamedTuple):
    by_name: dict[str, Check]
    reads_fields: bool  # whether an axis is written as "{field}"


_checks: weakref.WeakKeyDictionary[type, _FieldChecks] = weakref.WeakKeyDictionary()


def _compile_field(cls: type, field: dataclasses.Field[Any]) -> Check:
    owner = next(c for c in cls.__mro__ if field.name in inspect.get_annotations(c))
    module_names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    local_names = {
        **vars(owner).get("__jarp_names__", {}),
        **{name: v for name, v in vars(owner).items() if isinstance(v, type)},
        **{p.__name__: p for p in getattr(owner, "__type_params__", ())},
        owner.__name__: owner,
        "Self": owner,
    }
    for name in cls.__dataclass_fields__:  # pyright: ignore[reportAttributeAccessIssue]
        local_names.pop(name, None)  # a default that is a class is no type alias
    annotation = owner if field.type is Self else field.type
    return compile_annotation(annotation, module_names, local_names)


def _field_checks(cls: type) -> _FieldChecks:
    """Compiled at the first instance, when names defined below the class exist."""
    if (checks := _checks.get(cls)) is None:
        fields = dataclasses.fields(cls)
        checks = _checks[cls] = _FieldChecks(
            {field.name: _compile_field(cls, field) for field in fields},
            reads_fields=any("{" in str(field.type) for field in fields),
        )
    return checks


def _values(module: Any) -> dict[str, Any]:
    state, values = vars(module), {}  # quicker than reading each field
    for name in _field_checks(type(module)).by_name:
        value = state[name] if name in state else getattr(module, name)
        values[name] = value.value if isinstance(value, Box) else value
    return values


def _mismatch(module: Any, values: Mapping[str, Any]) -> Found:
    checks, reads_fields = _field_checks(type(module))
    items = [(name, value, checks[name]) for name, value in values.items()]
    variables = {"self": module, **_values(module)} if reads_fields else {}
    return mismatch_in_own_scope(items, variables)


def _on_elements(
    fn: Callable[[dict[str, Any]], Found],
    values: Mapping[str, Any],
    depths: Mapping[str, int],
) -> Found:
    """Call `fn` with tracers for the arrays, less `depths[name]` leading axes.

    jaxtyping takes a tracer for an array, but not a `jax.ShapeDtypeStruct`.
    """

    def element(leaf: Any, depth: int) -> Any:
        return abstract(leaf).update(shape=leaf.shape[depth:])

    def is_replaced(leaf: Any, depth: int) -> bool:
        return is_shaped(leaf) if depth else isinstance(leaf, jax.ShapeDtypeStruct)

    parts = {name: flatten(value) for name, value in values.items()}
    stand_ins = {
        (name, i): element(leaf, depths.get(name, 0))
        for name, (leaves, _) in parts.items()
        for i, leaf in enumerate(leaves)
        if is_replaced(leaf, depths.get(name, 0))
    }
    result: list[Found] = []

    def run(tracers: dict[tuple[str, int], Any]) -> None:
        traced = dict(values)
        for name in {name for name, _ in tracers}:
            leaves, treedef = parts[name]
            filled = (tracers.get((name, i), x) for i, x in enumerate(leaves))
            traced[name] = treedef.unflatten(filled)
        if found := fn(traced):  # the tracer must not outlive its trace
            value = jax.tree.map(
                lambda x: abstract(x) if is_shaped(x) else x, found[1].value
            )
            result.append((found[0], found[1]._replace(value=value)))

    jax.eval_shape(run, stand_ins)
    return result[0] if result else None


def _fits(module: Any, name: str, depth: int) -> bool:
    values = {name: getattr(module, name)}
    return not _on_elements(lambda v: _mismatch(module, v), values, {name: depth})


def _batch_depth(module: Any, name: str) -> int | None:
    """How many axes `vmap` put in front of a field; `None` if no count explains it."""
    value = getattr(module, name)
    if not _mismatch(module, {name: value}):
        return 0
    ranks = [len(leaf.shape) for leaf in flatten(value)[0] if is_shaped(leaf)]
    depths = range(min(ranks, default=0) + 1)
    return next((depth for depth in depths if _fits(module, name, depth)), None)


def _error(module: Any, found: tuple[str, Mismatch]) -> jaxtyping.TypeCheckError:
    return found[1].error(f"{type(module).__name__}.{found[0]}")


def check_fields(module: Any) -> None:
    values = _values(module)
    if _mismatch(module, values) and (
        found := _on_elements(lambda v: _mismatch(module, v), values, {})
    ):
        raise _error(module, found)


def check_changed_fields(
    module: Any, original: Any, changed: Mapping[str, Any]
) -> None:
    """Check a changed copy, allowing for what transforms did to the original.

    `vmap` adds axes, and `eqx.partition` or `jax.tree.map` may put anything in a
    field. A new value may have the batch axes of the old one, or none.
    """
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
    checked = {name: values[name] for name in kept}
    if found := _on_elements(lambda v: _mismatch(module, v), checked, kept):
        raise _error(module, found)
