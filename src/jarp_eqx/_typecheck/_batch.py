"""`Batch`: the annotation of modules that are stacked along leading axes."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated

import equinox as eqx
import jax
import jaxtyping
from jaxtyping import PyTree

from jarp_eqx._partition._arrays import abstract, flatten, is_shaped, one_member
from jarp_eqx._paths._parts import below
from jarp_eqx._text import short
from jarp_eqx._typecheck._annotations import Hint, is_subclass
from jarp_eqx._typecheck._axes import (
    Axes,
    Mismatch,
    ShapeAndDtype,
    Walk,
    any_array,
    hint_text,
)


@dataclasses.dataclass(frozen=True)
class Leading:
    """What `Batch[Rod, "b"]` adds to `Rod`, as the metadata of `typing.Annotated`."""

    dim_str: str  # as in jaxtyping's own annotations

    def __repr__(self) -> str:
        return f"leading axes {self.dim_str!r}"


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


def on_one_member(
    check: Callable[..., Mismatch | None], trees: list[PyTree], depths: Iterable[int]
) -> Mismatch | None:
    """Call `check(*trees)` without the first `depth` axes of each tree's arrays.

    It gets tracers, also for each `jax.ShapeDtypeStruct`. jaxtyping takes a tracer for
    an array, and making one computes nothing.
    """
    leaves, mismatches = [], []
    for tree, depth in zip(trees, depths, strict=True):
        leaves += [one_member(leaf, depth) for leaf in flatten(tree)[0]]

    def untraced(leaf: object) -> object:
        return abstract(leaf) if isinstance(leaf, jax.Array) else leaf

    def run(tracers: dict[int, jax.Array]) -> None:
        traced = [tracers.get(index, leaf) for index, leaf in enumerate(leaves)]
        if mismatch := check(*jax.tree.structure(trees).unflatten(traced)):
            # The tracers must not outlive their trace.
            value = jax.tree.map(untraced, mismatch.value)
            mismatches.append(mismatch._replace(value=value))

    structs = {i: x for i, x in enumerate(leaves) if type(x) is jax.ShapeDtypeStruct}
    jax.eval_shape(run, structs)
    return mismatches[0] if mismatches else None


_STACK = "Stack the members with jarp.tree.stack, or correct the annotation."


def batch_mismatch(
    hint: Hint, member: Walk, value: PyTree, path: str, axes: Axes
) -> Mismatch | None:
    """Check the leading axes of every array, and then one member with `member`."""
    declared, *_, leading = typing.get_args(hint)
    if is_subclass(declared, eqx.Module) and not isinstance(value, declared):
        return Mismatch(path, hint, value, fix=_STACK)
    name, unnamed = hint_text(hint), any_array(leading.dim_str)
    front = type(unnamed)(f"the leading axes of {name}", (unnamed,), {})
    keyed = jax.tree.leaves_with_path(value)
    arrays = [(below(path, keys), leaf) for keys, leaf in keyed if is_shaped(leaf)]

    def at_depth(depth: int, value: PyTree, path: str, axes: Axes) -> Mismatch | None:
        first = arrays[0][1].shape[:depth] if arrays else None
        for where, array in arrays:
            shape = array.shape[:depth]
            reason = axes.match(front, ShapeAndDtype(shape, array.dtype), where)
            if not reason and shape != first and "#" not in leading.dim_str:
                reason = f"{arrays[0][0]} has the leading axes {first}"  # "_" or "..."
            if reason:
                return Mismatch(where, front, array, reason, _STACK, is_array=True)
        mismatch = on_one_member(lambda x: member(x, path, axes), [value], [depth])
        if mismatch is None or not arrays:
            return mismatch
        note = f"that is one member of {name}, without the leading axes {first}"
        reason = "; ".join(filter(None, (note, mismatch.reason)))
        fix = mismatch.fix if "set by" in reason else _STACK
        return mismatch._replace(reason=reason, fix=fix)

    if front.index_variadic is None:
        return at_depth(len(front.dims), value, path, axes)
    # With "*b", the declared shapes have to tell where the leading axes end.
    least = len(front.dims) - 1
    most = min((len(array.shape) for _, array in arrays), default=0)
    results = [
        axes.attempt(functools.partial(at_depth, depth), value, path)
        for depth in range(least, max(least, most) + 1)
    ]
    passed = [result for result in results if isinstance(result, Axes)]
    if len(passed) > 1:  # wait until another value has bound "*b"
        axes.unresolved.append((hint, jaxtyping.AnnotationError()))
        return None
    if passed:
        return axes.adopt(passed[0])
    mismatches = [result for result in results if isinstance(result, Mismatch)]
    return max(mismatches, key=lambda mismatch: "set by" in mismatch.reason)
