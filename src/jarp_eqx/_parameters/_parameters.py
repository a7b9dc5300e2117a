"""`parameters`: which values are free, and how each is unconstrained."""

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import (
    AnyArray,
    abstract,
    at_least_float32,
    eager_if_concrete,
    from_numpy,
    gathered,
    has_tracers,
    is_shaped,
    on_device,
)
from jarp_eqx._core._bounds import (
    Bounds,
    BoundsLike,
    Transform,
    padded,
    parse_transform,
    real_array,
)
from jarp_eqx._core._entries import EntryMask
from jarp_eqx._core._paths import (
    Part,
    Patterns,
    fixed_fields,
    leaf_parts,
    marked_fields,
    parts,
    same_path,
    shown,
)
from jarp_eqx._core._selection import (
    Selection,
    is_inexact_leaf,
    select_leaves,
)
from jarp_eqx._core._skeleton import partition
from jarp_eqx._internals import warn
from jarp_eqx._parameters._builder import (
    Builder,
    Recipe,
    ValueMap,
    assemble,
    check_ties,
)
from jarp_eqx._parameters._ties import (
    ArrayType,
    Source,
    Tie,
    find_ties,
    origins,
)
from jarp_eqx._ravel._bounds import bounds_at
from jarp_eqx._text import entry_name, short

_T = TypeVar("_T")


def parameters(
    tree: _T,
    /,
    *,
    select: Selection = "**",
    exclude: Selection = (),
    bounds: Mapping[str, BoundsLike | None] | None = None,
    scale: Mapping[str, ArrayLike | list[float] | None] | None = None,
    transform: Mapping[str, Transform | None] | None = None,
    tie: Mapping[str, Source] | None = None,
) -> tuple[dict[str, jax.Array], Builder[_T]]:
    """Give the free values of a tree, unconstrained, for any optimiser or sampler.

    Every option goes by pattern, as in [`find`][jarp_eqx.tree.find]. `bounds`, `scale`
    and `transform` skip the values that are not free, and `None` in them means none.

    Args:
        tree: Any PyTree.
        select: What is free, in any form that [`ravel`][jarp_eqx.ravel] takes. By
            default it is every floating or complex array that is not `trainable=False`.
        exclude: What to hold fixed nevertheless.
        bounds: `(lower, upper)`, maybe traced, in place of what the fields declare.
        scale: A typical size for a value with no bound or transform: `x = size * u`.
        transform: An object with NumPyro's interface, such as `biject_to(simplex)`, in
            place of what the fields declare.
        tie: For values that are no parameters, the path or the function of the model
            that gives them. Ties are filled in order.

    Returns:
        `{path: array}`, and the [`Builder`][jarp_eqx.Builder] that makes a model of
            any real values in it. An array with no bound, scale or transform is the
            tree's own. The others are float32 at least, and one that is partly free
            is 1-D.

    Raises:
        ValueError: If a concrete value is not strictly inside its bounds or the range
            of its transform, a pattern matches nothing, or nothing is free.

    Examples:
        >>> peaks = [{"height": jnp.ones(()), "width": jnp.ones(())}] * 2
        >>> params, build = jarp.parameters(
        ...     peaks, bounds={"*.width": (0, None)}, tie={"*.width": "0.width"}
        ... )
        >>> list(params)
        ['0.height', '0.width', '1.height']
        >>> print(build(params | {"0.width": -2.0})[1]["width"])
        0.13533528
    """
    found = parts(tree)
    chosen = select_leaves(found, select, exclude, "parameters", is_inexact_leaf)
    choices = [chosen.get(i, False) for i, part in enumerate(found) if part.is_leaf]
    ties = find_ties(found, tie)
    rules = _Rules(found, ties, bounds, scale, transform)
    types, masks, fixed, maps, free = {}, {}, {}, {}, {}
    for leaf, choice in zip(leaf_parts(found), choices, strict=True):
        path, value = leaf.path, leaf.value
        if choice is not False and not is_shaped(value):  # a float that was named
            value = on_device(np.asarray(value))
        elif not (is_shaped(value) or isinstance(value, jax.Ref)):
            continue
        if path in types:
            raise same_path(path)
        types[path] = _type_of(value)
        if path in rules.tied:
            continue
        if choice is not True:
            fixed[path] = value
        if isinstance(choice, np.ndarray):
            masks[path] = EntryMask(choice)
        if choice is not False:
            free[path] = value
            maps[path] = rules.map_of(leaf, types[path][1], masks.get(path))
    if not free:
        raise _nothing_free(found, rules.tied)
    maps |= rules.checks_of_tied()
    maps = {path: value_map for path, value_map in maps.items() if value_map}
    params = _unconstrained(free, maps, masks)
    is_array = [leaf.path in types for leaf in leaf_parts(found)]
    model = partition(tree, also=is_array)[1]
    param_types = {path: _type_of(u) for path, u in params.items()}
    build = assemble(Recipe(model, types, param_types, masks, ties), (fixed, maps))
    if ties:
        jax.eval_shape(check_ties, build, params)
    if maps.keys() - params.keys() and _has_values((build, params)):
        with jax.core.eval_context():
            build(params)  # refuses a tied start that breaks what is declared
    return params, build


def _has_values(tree: PyTree) -> bool:
    abstract_types = jax.core.Tracer | jax.ShapeDtypeStruct
    return not any(isinstance(x, abstract_types) for x in jax.tree.leaves(tree))


def _type_of(array: Any) -> ArrayType:
    return array.shape, abstract(array).dtype


def _nothing_free(found: Sequence[Part], tied: Collection[str]) -> ValueError:
    floats = [leaf for leaf in leaf_parts(found) if is_inexact_leaf(leaf.value)]
    arrays = [leaf for leaf in floats if is_shaped(leaf.value)]
    trainable = [leaf for leaf in arrays if not fixed_fields(found, leaf)]
    if not arrays:
        reason = "the tree has no floating array. Python numbers are metadata, and "
        reason += "integers are not fitted: write jnp.array(1.0), or use array()"
    elif not trainable:
        reason = "every floating array is trainable=False. Name one in select="
    elif all(leaf.path in tied for leaf in trainable):
        reason = "every array that is not fixed is tied. Take one out of tie="
    else:
        paths = [leaf.path for leaf in trainable if leaf.path not in tied]
        reason = f"select= and exclude= leave none of {short(paths)}. Choose some"
    return ValueError(f"parameters: nothing is left to fit, since {reason}.")


class _Rules:
    """What the options and the fields say about each value. The options win."""

    def __init__(
        self,
        found: Sequence[Part],
        ties: Sequence[Tie],
        bounds: object,
        scale: object,
        transform: object,
    ) -> None:
        self.bounds, self.scale, self.transform = (
            Patterns.of(given, f"parameters({option}=)", example).check(found)
            for given, option, example in [
                (bounds, "bounds", '{"**.rate": (0, None)}'),
                (scale, "scale", '{"**.centre": 5e-7}'),
                (transform, "transform", '{"shares": biject_to(simplex)}'),
            ]
        )
        self.found = found
        targets = {path for tie in ties for path, _ in tie.targets}
        self.tied = {x.path: x for x in leaf_parts(found) if x.path in targets}
        # What is declared for a copy must hold for its origin.
        self.copies: dict[str, list[Part]] = collections.defaultdict(list)
        self.kept: set[str] = set()  # the copies for which `map_of` has seen to that
        for path, origin in origins(ties).items():
            self.copies[origin].append(self.tied[path])

    def _transform(self, leaf: Part) -> object:
        declared = (d.transform for _, d in marked_fields(self.found, leaf))
        own = next((x for x in declared if x is not None), None)
        # For a tied value, an option only replaces what is declared.
        is_skipped = own is None and leaf.path in self.tied
        return None if is_skipped else self.transform.value_at(leaf.path, own)

    def _bounds(self, leaf: Part) -> Bounds | None:
        declared = (d.bounds for _, d in marked_fields(self.found, leaf))
        if leaf.path in self.tied and not any(declared):
            return None
        value = leaf.value if is_shaped(leaf.value) else np.asarray(leaf.value)
        return bounds_at(self.found, leaf, _type_of(value)[1], self.bounds, True)

    def map_of(
        self, leaf: Part, dtype: np.dtype, mask: EntryMask | None
    ) -> ValueMap | None:
        name, copies = shown(leaf.path), self.copies.get(leaf.path, [])
        bounds, transform = self._bounds(leaf), self._transform(leaf)
        for copy in copies:
            if bounds is None and transform is None:
                transform = self._transform(copy)
        if transform is not None:
            self.kept |= {
                copy.path
                for copy in copies
                if self._transform(copy) is transform and not self._bounds(copy)
            }
            if bounds is not None:
                raise ValueError(
                    f"parameters: {name} has both bounds and a transform. Drop one, "
                    f"with bounds={{{leaf.path!r}: None}} or "
                    f"transform={{{leaf.path!r}: None}}."
                )
            if mask is not None:
                raise ValueError(
                    f"parameters: {name} has a transform, but only a part of it is "
                    "free. Select all of it or none, or make the part a field."
                )
            return ValueMap(transform=partition(parse_transform(transform, name)))
        for copy in copies:
            if np.shape(copy.value) == np.shape(leaf.value) and (
                own := self._bounds(copy)
            ):
                own = own.held_in(dtype)
                bounds = own if bounds is None else bounds.intersection(own, name)
            if mask is None and self._transform(copy) is None:
                self.kept.add(copy.path)
        scale = self._scale(leaf, dtype)
        if mask is not None:
            bounds = bounds and Bounds(*map(mask.take_compact, bounds.sides))
            scale = None if scale is None else mask.take_compact(scale)
        if bounds is None or bounds.is_open:
            return None if scale is None else ValueMap(on_device(scale))
        interval = bounds.interval()
        if scale is None or not interval.has_gaps:
            return on_device(ValueMap(None, interval))
        xp: Any = jnp if has_tracers((scale, interval)) else np
        is_open = xp.isinf(bounds.lower) & xp.isinf(bounds.upper)
        return on_device(ValueMap(xp.where(is_open, scale, 1), interval))

    def _scale(self, leaf: Part, dtype: np.dtype) -> AnyArray | None:
        if (given := self.scale.value_at(leaf.path)) is None:
            return None
        name = shown(leaf.path)
        scale = padded(
            real_array(given, "a scale", name), np.shape(leaf.value), "scales", name
        )
        with np.errstate(over="ignore"):
            scale = scale.astype(at_least_float32(dtype))
        if not has_tracers(scale) and not (np.isfinite(scale) & (scale > 0)).all():
            raise ValueError(
                f"{name}: a scale is a typical size, so it must be positive and finite "
                f"in {scale.dtype}; got {short(given)}."
            )
        return scale

    def checks_of_tied(self) -> dict[str, ValueMap]:
        """What tied values declare and no origin keeps, for `build` to check."""
        maps = {}
        for path in self.tied.keys() - self.kept:
            if bounds := self._bounds(self.tied[path]):
                maps[path] = on_device(ValueMap(None, bounds.interval()))
            elif (transform := self._transform(self.tied[path])) is not None:
                maps[path] = ValueMap(transform=partition(transform))
        return maps


def _unconstrained(
    free: Mapping[str, Any],
    maps: Mapping[str, ValueMap],
    masks: Mapping[str, EntryMask],
) -> dict[str, Array]:
    params, verdicts = dict(free), {}
    for path in free:
        if path not in maps and path not in masks:
            continue
        x, value_map = from_numpy(free[path], shown(path)), maps.get(path)
        start: Callable[..., Any] = functools.partial(_start, masks.get(path))
        if isinstance(x, jax.ShapeDtypeStruct):
            u = jax.eval_shape(start, value_map, x)[0]
            params[path] = u.update(sharding=x.sharding) if u.shape == x.shape else u
            continue
        try:
            with eager_if_concrete((x, value_map)):
                params[path], *verdicts[path] = start(value_map, x)
        except Exception as error:
            error.add_note(f"That is the transform of {shown(path)}.")
            raise
    for path, (is_valid, is_resolved) in verdicts.items():
        if has_tracers(is_valid):
            continue
        if not gathered(is_valid):  # only now, so that the device runs ahead
            raise _bad_start(
                path, free[path], params[path], maps[path], masks.get(path)
            )
        if not gathered(is_resolved):
            warn(
                f"parameters: the bounds of {shown(path)} are so far from it that "
                f"{params[path].dtype} cannot resolve its value, which moves by over "
                "1%. Write None for an open side, tighten them, or enable 64-bit types."
            )
    return params


def _start(
    mask: EntryMask | None, value_map: ValueMap | None, x: Any
) -> tuple[Array, ArrayLike, ArrayLike]:
    """The unconstrained value, whether `x` is valid, and whether it comes back."""
    x = jnp.asarray(x if mask is None else mask.take(x))
    if value_map is None:
        return x, True, True
    u, is_valid = value_map.inverse(x)
    return u, is_valid, value_map.bounds is None or _comes_back(value_map, u, x)


@jax.jit
def _comes_back(value_map: ValueMap, u: Array, x: Array) -> Array:
    x = x.astype(u.dtype)
    error, size = (jnp.abs(y).max(initial=0) for y in (value_map(u) - x, x))
    return (error <= size / 100) | (size == 0)


def _bad_start(
    path: str, x: AnyArray, u: Array, value_map: ValueMap, mask: EntryMask | None
) -> ValueError:
    if value_map.bounds is None:
        return value_map.range_error(f"parameters: {shown(path)}", x, u)

    def name_of(index: Sequence[Any]) -> str:
        if mask is not None:
            index = np.unravel_index(mask.indices[index[0]], mask.shape)
        return f"parameters: {shown(entry_name(path, index))}"

    x = gathered(x).astype(value_map.bounds.dtype)
    return value_map.bounds.bounds().refusal(
        x if mask is None else mask.take(x), name_of, u
    )
