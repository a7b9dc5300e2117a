"""Check the fields of one module, in a set of axis names of its own."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import equinox as eqx

from jarp_eqx._typecheck._axes import Axes, Walk
from jarp_eqx._typecheck._mismatch import Mismatch

_UNSET = dataclasses.MISSING


class Fields(NamedTuple):
    """The compiled annotations of one module class."""

    walks: Mapping[str, Walk]
    reads_fields: bool  # whether an axis may be written as "{field}"

    def values(self, module: object) -> dict[str, object]:
        """The fields that are set, which inside `__init__` need not be all."""
        values = {name: getattr(module, name, _UNSET) for name in self.walks}
        return {name: value for name, value in values.items() if value is not _UNSET}

    def new_axes(self, module: object) -> Axes:
        if not self.reads_fields:  # a scope without variables opens much faster
            return Axes()
        return Axes({"self": module, **self.values(module)})

    def mismatch(self, module: object, values: Mapping[str, object]) -> Mismatch | None:
        """Check `values`, by name, as fields of `module`."""
        owner, axes = type(module).__name__, self.new_axes(module)
        items = [(self.walks[n], value, f"{owner}.{n}") for n, value in values.items()]
        return axes.run(lambda: axes.check(items))


def _arrays_only(part: Walk) -> Walk:
    """Transforms put `None`, masks and tracers in any field, and that is no error."""

    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        mismatch = part(value, path, axes)
        return mismatch if mismatch and mismatch.is_array else None

    return walk


def module_walk(fields_of: Callable[[type], Fields], share_axes: bool) -> Walk:
    """Compare the arrays of a finished module with the shapes that its class declares.

    Any other value passes. With `share_axes`, its axis names join the caller's.
    """

    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        if not isinstance(value, eqx.Module):
            return None
        fields = fields_of(type(value))
        own = fields.new_axes(value)
        items = [
            (_arrays_only(fields.walks[name]), field, f"{path}.{name}")
            for name, field in fields.values(value).items()
        ]
        if mismatch := own.run(lambda: own.check(items)):
            batch = f"jarp.Batch[{type(value).__name__}, 'b']"
            fix = f"If this is a batch, annotate it as {batch}, or call under vmap."
            return mismatch._replace(fix=fix)
        return axes.adopt(own) if share_axes else None

    return walk
