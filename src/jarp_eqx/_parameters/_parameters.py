"""`parameters`: the free values of a model, unconstrained, and the way back."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._classes._conversion import Converter
from jarp_eqx._constraints._maps import ValueMap, widened_dtype
from jarp_eqx._constraints._starts import Subject, require_start, try_start
from jarp_eqx._parameters._builder import Builder, Recipe, assemble, has_values
from jarp_eqx._parameters._map_choice import MapChoice
from jarp_eqx._parameters._ties import ArrayType, find_ties, origins, require_order
from jarp_eqx._partition._arrays import (
    abstract,
    as_plain_numpy,
    eager_if_concrete,
    from_numpy,
    is_integer,
    is_shaped,
    is_sparse,
    on_device,
)
from jarp_eqx._partition._skeleton import partition
from jarp_eqx._paths._entries import EntryMask
from jarp_eqx._paths._parts import RAW, Part, marked_fields, parts, same_path, shown
from jarp_eqx._paths._passed_over import chosen_if_floats, refuse_lookalikes, reusable
from jarp_eqx._paths._rules import ByRule, flat_key
from jarp_eqx._paths._selection import (
    Choice,
    Selection,
    is_inexact_leaf,
    select_leaves,
)
from jarp_eqx._text import array_type, entry_name, noting

_T = TypeVar("_T")


def parameters(
    tree: _T,
    /,
    *,
    select: Selection = "**",
    exclude: Selection = (),
    bounds: ByRule | None = None,
    scale: ByRule | None = None,
    transform: ByRule | None = None,
    tie: ByRule | None = None,
) -> tuple[dict[str, jax.Array], Builder[_T]]:
    """Give the free values of a tree, unconstrained, for any optimiser or sampler.

    Every option takes [rules](choosing.md). In the last four, a value of `None` lifts
    what a field or an earlier rule says. `bounds`, `scale` and `transform` pass over
    the arrays that are fixed or excluded.

    Args:
        tree: Any PyTree.
        select: What is free. By default it is every floating or complex array that is
            not in a `trainable=False` field.
        exclude: What to hold fixed nevertheless.
        bounds: `{rule: (lower, upper)}`, in place of what the fields declare. Write
            `None` for an open side. A bound may be an array, and may be traced.
        scale: `{rule: size}`, a typical size for a value with no bound or transform.
            The parameter is the value divided by that size.
        transform: `{rule: transform}`, in place of what the fields declare. A transform
            has NumPyro's interface, as `biject_to(simplex)` does.
        tie: `{rule: source}`, for values that are no parameters. The source is the path
            of another value, or a function of the model. Ties are filled in order.

    Returns:
        `params`, a dict of arrays in JAX's order of keys, and the
            [`Builder`][jarp_eqx.Builder] that makes a model of any real values in it.
            An array with no bound, scale or transform is the tree's own, and its key is
            its path. Any other is float32 at least, and its key ends in `.raw`. An
            array that is only partly free is 1-D.

    Raises:
        TypeError: If a leaf would be free but is no floating array: integers in an
            `array()` field that is not annotated for them, or a pandas or xarray value.
        ValueError: If a start is not strictly inside its bounds or the range of its
            transform, if a rule has no effect, or if nothing is free. A traced start
            raises when the program runs, through `equinox.error_if`.

    Examples:
        >>> peaks = [{"height": jnp.ones(()), "width": jnp.ones(())}] * 2
        >>> params, build = jarp.parameters(
        ...     peaks, bounds={"*.width": (0, None)}, tie={"*.width": "0.width"}
        ... )
        >>> list(params)
        ['0.height', '0.width.raw', '1.height']
        >>> print(build(params | {"0.width.raw": -2.0})[1]["width"])
        0.13533528
    """
    plan = plan_parameters(
        tree,
        select=select,
        exclude=exclude,
        bounds=bounds,
        scale=scale,
        transform=transform,
        tie=tie,
    )
    return checked_start(plan), plan.build


class Plan(NamedTuple):
    """A model that has been taken apart, before any value is looked at.

    Attributes:
        build: Puts the model together again.
        arrays: Every array of the model by path, in natural units.
        hidden: The paths whose values no error may show.
        caller: The name of the public function, which errors begin with.
    """

    build: Builder[Any]
    arrays: dict[str, Any]
    hidden: Collection[str]
    caller: str


def plan_parameters(
    tree: PyTree,
    *,
    select: Selection,
    exclude: Selection,
    tie: object,
    caller: str = "parameters",
    **options: Any,
) -> Plan:
    """Decide what is free, fixed and tied, and which map each free array has."""
    all_parts, select, exclude = parts(tree), reusable(select), reusable(exclude)
    refuse_lookalikes(all_parts, select, exclude, caller, is_inexact_leaf)
    ties = find_ties(all_parts, tie, caller)
    origin_of = origins(ties)
    _refuse_whole_numbers(all_parts, select, exclude, origin_of, caller)
    chosen, excluded = select_leaves(
        all_parts, select, exclude, caller, is_inexact_leaf
    )
    index_of, arrays = _arrays_by_path(all_parts, chosen)
    types = {path: _type_of(array) for path, array in arrays.items()}
    _refuse_excluded_ties(origin_of, index_of, chosen, excluded, caller)

    untied = {
        p: chosen.get(i, False) for p, i in index_of.items() if p not in origin_of
    }
    free = [path for path, choice in untied.items() if choice is not False]
    fixed = {
        path: arrays[path] for path, choice in untied.items() if choice is not True
    }
    masks = {p: EntryMask(x) for p, x in untied.items() if isinstance(x, np.ndarray)}

    decided = chosen.keys() | excluded.keys()
    choice = MapChoice(all_parts, index_of, types, origin_of, decided, options, caller)
    if not free:
        raise ValueError(
            f"{caller}: nothing is left to fit. No floating array is selected that is "
            "not also excluded or tied. A trainable=False field needs its name in "
            "select=. Python numbers and integers are not fitted: write "
            "jnp.array(1.0), or use array()."
        )
    maps = {path: choice.for_free(path, masks.get(path)) for path in free}
    for path, origin in origin_of.items():
        if untied.get(origin) is not True:  # or else the origin's map sees to it
            maps[path] = choice.for_checking(path)
    maps = {path: value_map for path, value_map in maps.items() if value_map}
    choice.require_scales_used()

    taken = set(index_of.values())
    is_array = [i in taken for i, part in enumerate(all_parts) if part.is_leaf]
    recipe = Recipe(
        model=partition(tree, also=is_array)[1],
        arrays=types,
        params={p: _raw_type(p, types[p], masks.get(p), maps.get(p)) for p in free},
        masks=masks,
        ties=ties,
        keys=_keys(all_parts, {path: index_of[path] for path in free}, maps),
        limits={path: own for path in fixed if (own := choice.for_fixed(path))},
        map_shapes={
            path: [np.shape(x) for x in jax.tree.leaves(value_map)]
            for path, value_map in maps.items()
        },
    )
    if ties:
        require_order(ties, arrays, types, recipe.fill, caller)
    hidden = {path for path, index in index_of.items() if all_parts[index].is_hidden}
    return Plan(assemble(recipe, (fixed, maps)), arrays, hidden, caller)


def _may_stand_for_floats(all_parts: Sequence[Part], part: Part) -> bool:
    """Whether this is integers in an `array()` field that does not ask for them."""
    if not (part.is_array and is_integer(part.value.dtype)):
        return False
    _, marker = next(marked_fields(all_parts, part), (None, None))
    if not isinstance(marker, Converter) or marker.role != "array":
        return False
    holder = all_parts[part.parent].value
    is_index = is_sparse(holder) and part.value is not holder.data
    return not (is_index or marker.read_hint().names_integers)


def _refuse_whole_numbers(
    all_parts: Sequence[Part],
    select: Selection,
    exclude: Selection,
    tied: Collection[str],
    caller: str,
) -> None:
    """Someone who writes `5` for `5.0` must not get a fit that leaves it at 5."""
    integers = [
        index
        for index, part in enumerate(all_parts)
        if _may_stand_for_floats(all_parts, part) and part.path not in tied
    ]
    for part in chosen_if_floats(
        all_parts, integers, select, exclude, caller, is_inexact_leaf
    ):
        raise TypeError(
            f"{caller}: {shown(part.path)} is {array_type(part.value)}, and integers "
            "are not trained, so it would never move. To train it, give it floats: "
            "write 5.0 for 5. If integers are meant, annotate the field as "
            f"Int[Array, ...], mark it trainable=False, or pass exclude={part.path!r}."
        )


def _arrays_by_path(
    all_parts: Sequence[Part], chosen: Collection[int]
) -> tuple[dict[str, int], dict[str, Any]]:
    """The index and the value of each array. A chosen Python float becomes one."""
    index_of, arrays = {}, {}
    for index, part in enumerate(all_parts):
        value = part.value
        if index in chosen and not is_shaped(value):
            value = on_device(np.asarray(value))
        if part.is_leaf and (is_shaped(value) or isinstance(value, jax.Ref)):
            if part.path in index_of:
                raise same_path(part.path)
            index_of[part.path], arrays[part.path] = index, as_plain_numpy(value)
    return index_of, arrays


def _type_of(array: Any) -> ArrayType:
    return array.shape, abstract(array).dtype


def _raw_type(
    path: str, natural: ArrayType, mask: EntryMask | None, value_map: ValueMap | None
) -> ArrayType:
    """The type of a free array in `params`."""
    shape, dtype = natural
    shape = shape if mask is None else (mask.count,)
    if value_map is None:
        return shape, dtype
    if value_map.transform is None:
        return shape, widened_dtype(dtype)
    with _naming_the_transform(path):
        # A fresh function, so that JAX's cache keeps nothing alive.
        u = jax.eval_shape(lambda: value_map.inverse(jnp.zeros(shape, dtype)))
    return _type_of(u)


def _refuse_excluded_ties(
    origin_of: Mapping[str, str],
    index_of: Mapping[str, int],
    chosen: Mapping[int, Choice],
    excluded: Mapping[int, Choice],
    caller: str,
) -> None:
    """An excluded entry must not move, so it may only copy an entry that stays too."""
    for path, origin in origin_of.items():
        if index_of[path] not in excluded or origin not in index_of:
            continue
        moves = True if origin in origin_of else chosen.get(index_of[origin], False)
        if np.any(np.logical_and(excluded[index_of[path]], moves)):
            raise ValueError(
                f"{caller}: exclude= holds {shown(path)} fixed, but tie= would move "
                f"it. To keep it fixed, end tie= with {{{path!r}: None}}. To keep it "
                "tied, take it out of exclude=."
            )


def _keys(
    all_parts: Sequence[Part], index_of: Mapping[str, int], mapped: Collection[str]
) -> dict[str, str]:
    """The key in `params` of each free array."""
    keys = {}
    for path, index in index_of.items():
        endings = [RAW] if path in mapped else []
        keys[path] = flat_key(all_parts, all_parts[index], *endings)
        if endings and keys[path] in index_of:
            raise same_path(keys[path])
    return keys


def checked_start(plan: Plan) -> dict[str, Array]:
    """The `params` that give the model's own values. A bad start is refused."""
    build, recipe = plan.build, plan.build._recipe
    params = {key: _start_of(plan, path) for path, key in recipe.keys.items()}
    params = {key: params[key] for key in sorted(params)}
    # Raise now what `build` would raise later about the tied values.
    build._check_copies_of_fixed()
    if build._maps.keys() & recipe.origins.keys() and has_values((build, params)):
        with jax.core.eval_context():
            build(params)
    return params


def _start_of(plan: Plan, path: str) -> Any:
    recipe, x = plan.build._recipe, plan.arrays[path]
    mask, value_map = recipe.masks.get(path), plan.build._maps.get(path)
    if mask is None and value_map is None:
        return x
    if isinstance(x, jax.ShapeDtypeStruct):
        shape, dtype = recipe.params[path]
        sharding = x.sharding if shape == x.shape else None
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
    with eager_if_concrete((x, value_map)):
        x = free_entries(x, mask, path)
        if value_map is None:
            return x
        with _naming_the_transform(path):
            start = try_start(value_map, x)
    subject = start_subject(plan, path, x.shape, mask)
    return require_start(start, value_map, x, subject)


def free_entries(array: Any, mask: EntryMask | None, path: str) -> Array:
    array = from_numpy(array, shown(path))
    return jnp.asarray(array if mask is None else mask.take(array))


def _naming_the_transform(path: str) -> AbstractContextManager[None]:
    return noting(f"That is the transform of {shown(path)}.")


def start_subject(
    plan: Plan, path: str, shape: tuple[int, ...], mask: EntryMask | None
) -> Subject:
    name, is_hidden = f"{plan.caller}: {shown(path)}", path in plan.hidden
    if mask is None:
        return Subject.of_array(name, shape, is_hidden)
    return Subject(name, lambda i: entry_name(name, mask.index_of(i)), is_hidden)
