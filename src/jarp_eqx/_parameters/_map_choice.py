"""Which map each free array gets, from its fields, the options and its tied copies."""

import collections
from collections.abc import Container, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jarp_eqx._constraints._bounds import Bounds, padded, parse_transform, real_array
from jarp_eqx._constraints._maps import Interval, ValueMap
from jarp_eqx._parameters._ties import ArrayType
from jarp_eqx._partition._arrays import (
    AnyArray,
    at_least_float32,
    has_tracers,
    on_device,
)
from jarp_eqx._paths._entries import EntryMask
from jarp_eqx._paths._leaf_options import Option
from jarp_eqx._paths._parts import Part, marked_fields, shown
from jarp_eqx._paths._selection import is_inexact_leaf
from jarp_eqx._text import short


class MapChoice:
    """Reads `bounds=`, `scale=` and `transform=`, which override what fields declare.

    An array and its tied copies are one value, so what is said of a copy holds for its
    origin too.

    Args:
        all_parts: The parts of the model.
        index_of: The index of each array among the parts, by path.
        types: The type of each array, by path.
        origins: The origin of each tied array, by path.
        decided: The indices of the leaves that were selected, or excluded.
        options: The three options, by name.
        caller: The name of the public function, which errors begin with.
    """

    def __init__(
        self,
        all_parts: Sequence[Part],
        index_of: Mapping[str, int],
        types: Mapping[str, ArrayType],
        origins: Mapping[str, str],
        decided: Container[int],
        options: Mapping[str, object],
        caller: str,
    ) -> None:
        self._caller = caller
        self._parts, self._index_of, self._types = all_parts, index_of, types
        self._bounds, self._scale, self._transform = (
            Option(all_parts, options[name], caller, name, decided)
            for name in ("bounds", "scale", "transform")
        )
        self._copies: dict[str, list[str]] = collections.defaultdict(list)
        for path, origin in origins.items():
            if path != origin:
                self._copies[origin].append(path)
        # The arrays on which a scale would have no effect.
        self._unscaled = {path for path, origin in origins.items() if origin in origins}

    def _own_bounds(self, path: str) -> Bounds | None:
        if not self._is_inexact(path):
            return None
        index, dtype = self._index_of[path], self._types[path][1]
        return self._bounds.bounds_at(index, dtype, may_trace=True)

    def _own_transform(self, path: str) -> ValueMap | None:
        index = self._index_of[path]
        fields = marked_fields(self._parts, self._parts[index])
        declared = (field.transform for _, field in fields)
        innermost = next((x for x in declared if x is not None), None)
        transform = self._transform.value_at(index, innermost)
        if transform is None or not self._is_inexact(path):
            return None
        return ValueMap.of_transform(parse_transform(transform, shown(path)))

    def _is_inexact(self, path: str) -> bool:
        return jnp.issubdtype(self._types[path][1], jnp.inexact)

    def for_free(self, path: str, mask: EntryMask | None) -> ValueMap | None:
        """The map of a free array, or `None` if it is its own parameter."""
        shape, dtype = self._types[path]
        group = [path, *(x for x in self._copies[path] if self._types[x][0] == shape)]
        bounds = {x: own for x in group if (own := self._own_bounds(x))}
        transforms = {x: own for x in group if (own := self._own_transform(x))}
        if transforms:
            self._unscaled.update(group)
            return _only_transform(self._caller, path, transforms, list(bounds), mask)
        common = None
        for own in bounds.values():
            own = own.held_in(dtype)
            common = common.intersection(own, shown(path)) if common else own
        scale = self._scale_of(group)
        if mask is not None:
            common = common and Bounds(*map(mask.take_compact, common.sides))
            scale = None if scale is None else mask.take_compact(scale)
        if common is None or common.is_open:
            return None if scale is None else ValueMap(on_device(scale))
        xp: Any = jnp if has_tracers((scale, common.sides)) else np
        interval = Interval.of(common)
        if not common.is_traced and not _has_no_bound(np, common).any():
            self._unscaled.update(group)
        if scale is None or not interval.has_gaps:
            return on_device(ValueMap(None, interval))
        scale = xp.where(_has_no_bound(xp, common), scale, 1)
        return on_device(ValueMap(scale, interval))

    def _scale_of(self, group: Sequence[str]) -> AnyArray | None:
        """The scale from the last rule that covers an array, or one of its copies."""
        indices = [self._index_of[path] for path in group]
        rules = [self._scale.rule_at[i] for i in indices if i in self._scale.rule_at]
        if len(rules) > 1:
            rules.sort(key=self._scale.rules.index)
        if not rules or (given := rules[-1].value) is None:
            return None
        name, (shape, dtype) = shown(group[0]), self._types[group[0]]
        scale = padded(real_array(given, "a scale", name), shape, "scales", name)
        with np.errstate(over="ignore"):
            scale = scale.astype(at_least_float32(dtype))
        if not has_tracers(scale) and not (np.isfinite(scale) & (scale > 0)).all():
            raise ValueError(
                f"{name}: a scale is a typical size, so it must be positive and finite "
                f"in {scale.dtype}; got {short(given)}."
            )
        return scale

    def for_checking(self, path: str) -> ValueMap | None:
        """What a tied array must be checked against, if no map enforces that."""
        bounds, transform = self._own_bounds(path), self._own_transform(path)
        if transform is not None:
            bounded = [path] if bounds else []
            return _only_transform(self._caller, path, {path: transform}, bounded)
        return bounds and on_device(ValueMap(None, Interval.of(bounds)))

    def for_fixed(self, path: str) -> Bounds | None:
        """The declared bounds of a fixed array, unless an option overrides them."""
        index = self._index_of[path]
        return None if index in self._bounds.rule_at else self._own_bounds(path)

    def require_scales_used(self) -> None:
        """Call this once every free array has its map."""

        def may_be_scaled(index: int) -> bool:
            part = self._parts[index]
            is_float = part.is_leaf and is_inexact_leaf(part.value)
            return is_float and part.path not in self._unscaled

        self._scale.require_effect(
            may_be_scaled,
            "reaches only values that have bounds or a transform, or that a tie "
            "computes. A scale has no effect on those, so drop the rule. A value that "
            "is bounded by zero needs none: its parameter is its logarithm.",
        )


def _has_no_bound(xp: Any, bounds: Bounds) -> AnyArray:
    return xp.isinf(bounds.lower) & xp.isinf(bounds.upper)


def _only_transform(
    caller: str,
    path: str,
    transforms: Mapping[str, ValueMap],
    bounded: Sequence[str],
    mask: EntryMask | None = None,
) -> ValueMap:
    """The one transform of an array and its copies. It allows nothing beside it."""
    (owner, value_map), *others = transforms.items()
    if bounded:
        subject = shown(path)
        if bounded[0] != owner:
            subject = f"the value that ties {shown(bounded[0])} to {shown(owner)}"
        raise ValueError(
            f"{caller}: {subject} has both bounds and a transform. Drop one, with "
            f"bounds={{{bounded[0]!r}: None}} or transform={{{owner!r}: None}}."
        )
    for other, other_map in others:
        is_same = eqx.tree_equal(value_map, other_map)
        if not has_tracers(is_same) and not is_same:
            raise ValueError(
                f"{caller}: {shown(other)} and {shown(owner)} are tied, but have "
                f"different transforms. Drop one, with transform={{{other!r}: None}}."
            )
    if mask is not None:
        raise ValueError(
            f"{caller}: {shown(path)} has a transform, but only a part of it is "
            "free. Select all of it or none, or make the part a field."
        )
    return value_map
