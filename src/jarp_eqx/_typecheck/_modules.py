"""Check the fields of a module, and `Batch`: modules stacked along leading axes."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple

import equinox as eqx
import jax
import jaxtyping
from jaxtyping import PyTree

from jarp_eqx._core._arrays import is_shaped, one_member
from jarp_eqx._core._metadata import Box
from jarp_eqx._core._paths import below
from jarp_eqx._text import short
from jarp_eqx._typecheck._annotations import Hint
from jarp_eqx._typecheck._axes import (
    Axes,
    Mismatch,
    ShapeAndDtype,
    Walk,
    any_array,
    hint_text,
)

_UNSET = dataclasses.MISSING


class Fields(NamedTuple):
    """The compiled annotations of one module class."""

    walks: Mapping[str, Walk]
    reads_fields: bool  # whether an axis may be written as "{field}"
    axis_names: set[str]  # those that the annotations bind

    def values(self, module: object, with_metadata: bool = True) -> dict[str, object]:
        """The fields that are set, which inside `__init__` need not be all."""
        state = {} if with_metadata else vars(module)
        names = (name for name in self.walks if not isinstance(state.get(name), Box))
        values = {name: getattr(module, name, _UNSET) for name in names}
        return {name: value for name, value in values.items() if value is not _UNSET}

    def variables(self, module: object) -> dict[str, object] | None:
        if not self.reads_fields:  # a scope without variables opens much faster
            return None
        return {"self": module, **self.values(module)}

    def mismatch(self, module: object, values: Mapping[str, object]) -> Mismatch | None:
        """Check `values`, by name, as fields of `module`."""
        owner = type(module).__name__
        axes = Axes(self.variables(module), self.axis_names)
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
        own = Axes(fields.variables(value))
        items = [
            (_arrays_only(fields.walks[name]), field, f"{path}.{name}")
            for name, field in fields.values(value, with_metadata=False).items()
        ]
        if mismatch := own.run(lambda: own.check(items)):
            batch = f"jarp.Batch[{type(value).__name__}, 'b']"
            fix = f"If this is a batch, annotate it as {batch}, or call under vmap."
            return mismatch._replace(fix=fix)
        return axes.adopt(own) if share_axes else None

    return walk


@dataclasses.dataclass(frozen=True)
class Leading:
    """What `Batch[Rod, "b"]` adds to `Rod`, as the metadata of `typing.Annotated`."""

    axes: str

    def __repr__(self) -> str:
        return f"leading axes {self.axes!r}"


if TYPE_CHECKING:
    from typing import Annotated as Batch
else:

    class Batch:
        """Annotate a batch of modules: `Batch[Rod, "b"]`.

        Every array in the value has these leading axes, given as any jaxtyping axis
        string, and behind them the shape that `Rod` declares. The leading axes are
        shared with the other annotations of the function or class. Type checkers
        see `Rod`.

        Examples:
            >>> class Rod(jarp.Module):
            ...     x: Float[Array, " n"] = jarp.array()
            >>> @jarp.typed
            ... def tips(rods: jarp.Batch[Rod, " b"]) -> Float[Array, " b"]:
            ...     return rods.x[:, -1]
            >>> tips(jax.vmap(Rod)(jnp.ones((2, 5))))
            Array([1., 1.], dtype=float32)
            >>> tips(Rod(jnp.ones(5)))
            Traceback (most recent call last):
            jaxtyping.TypeCheckError: tips() argument rods.x: expected Float[Array...
        """

        def __new__(cls, *args: object, **kwargs: object) -> typing.NoReturn:
            raise TypeError(
                "Batch is an annotation, as in Batch[Rod, 'b']. To make a batch, use "
                "jarp.tree.stack or vmap."
            )

        def __class_getitem__(cls, item: object) -> Hint:
            match item:
                case tuple((member, str(axes))):
                    any_array(axes)  # jaxtyping refuses a malformed string
                    return Annotated[member, Leading(" ".join(axes.split()))]
            raise TypeError(
                "Batch takes a class and its leading axes, as in Batch[Rod, 'b']; "
                f"got {short(item)}."
            )


def on_tracers(
    check: Callable[[list[object]], Mismatch | None], leaves: Sequence[object]
) -> Mismatch | None:
    """Call `check` on `leaves`, with a tracer for each `jax.ShapeDtypeStruct`.

    jaxtyping takes a tracer for an array, and making one computes nothing.
    """
    found: list[Mismatch] = []

    def untraced(leaf: object) -> object:
        is_traced = isinstance(leaf, jax.Array)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_traced else leaf

    def run(tracers: dict[int, jax.Array]) -> None:
        if mismatch := check([tracers.get(i, x) for i, x in enumerate(leaves)]):
            # The tracers must not outlive their trace.
            value = jax.tree.map(untraced, mismatch.value)
            found.append(mismatch._replace(value=value))

    structs = {i: x for i, x in enumerate(leaves) if type(x) is jax.ShapeDtypeStruct}
    jax.eval_shape(run, structs)
    return found[0] if found else None


def batch_walk(hint: Hint, leading: Leading, member: Walk) -> Walk:
    """Check the leading axes of every array, and then one member with `member`."""
    name, axes_hint = hint_text(hint), any_array(leading.axes)
    front = type(axes_hint)(f"the leading axes of {name}", (axes_hint,), {})
    declared = typing.get_args(hint)[0]
    is_module = isinstance(declared, type) and issubclass(declared, eqx.Module)
    fix = "Stack the members with jarp.tree.stack, or correct the annotation."

    def at_depth(depth: int, value: PyTree, path: str, axes: Axes) -> Mismatch | None:
        keyed, treedef = jax.tree.flatten_with_path(value)
        first = None
        for keys, leaf in keyed:
            if not is_shaped(leaf):
                continue
            where, shape = below(path, keys), leaf.shape[:depth]
            reason = axes.match(front, ShapeAndDtype(shape, leaf.dtype), where)
            first = first or (shape, where)
            if not reason and shape != first[0] and "#" not in leading.axes:
                reason = f"{first[1]} has the leading axes {first[0]}"  # "_" or "..."
            if reason:
                return Mismatch(where, front, leaf, reason, fix, is_array=True)
        mismatch = on_tracers(
            lambda leaves: member(treedef.unflatten(leaves), path, axes),
            [one_member(leaf, depth) for _, leaf in keyed],
        )
        if mismatch is None or first is None:
            return mismatch
        note = f"that is one member of {name}, without the leading axes {first[0]}"
        reason = "; ".join(filter(None, (note, mismatch.reason)))
        advice = mismatch.fix if "set by" in reason else fix
        return mismatch._replace(reason=reason, fix=advice)

    def walk(value: PyTree, path: str, axes: Axes) -> Mismatch | None:
        if is_module and not isinstance(value, declared):
            return Mismatch(path, hint, value, fix=fix)
        if front.index_variadic is None:
            return at_depth(len(front.dims), value, path, axes)
        # With "*b", the declared shapes have to tell where the leading axes end.
        least = len(front.dims) - 1
        ranks = [len(x.shape) for x in jax.tree.leaves(value) if is_shaped(x)]
        results = [
            axes.attempt(functools.partial(at_depth, depth), value, path)
            for depth in range(least, max(least, min(ranks, default=0)) + 1)
        ]
        passed = [result for result in results if isinstance(result, Axes)]
        if len(passed) > 1 and ranks:  # wait until another value has bound "*b"
            axes.unresolved.append((hint, jaxtyping.AnnotationError()))
            return None
        if passed:
            return axes.adopt(passed[0])
        mismatches = [result for result in results if isinstance(result, Mismatch)]
        return max(mismatches, key=lambda m: "set by" in m.reason)

    return walk
