"""Leaves that the user takes for floating arrays, but that a choice would pass over."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import PyTree

from jarp_eqx._partition._arrays import (
    is_lookalike,
    lookalike_error,
    refuse_unit_or_mask,
)
from jarp_eqx._paths._parts import Part, shown
from jarp_eqx._paths._selection import Selection, choose


def reusable(selection: Selection) -> Selection:
    """A selection that can be read twice, which a generator of rules cannot."""
    return list(selection) if isinstance(selection, Iterator) else selection


def chosen_if_floats(
    all_parts: Sequence[Part],
    indices: Sequence[int],
    select: Selection,
    exclude: Selection,
    caller: str,
    can_take: Callable[[PyTree], bool],
) -> list[Part]:
    """Those of some leaves that `select_leaves` would choose, if they were floats."""
    if not indices:
        return []
    as_floats, as_given = list(all_parts), list(all_parts)
    for index in indices:
        value = all_parts[index].value
        floats = np.broadcast_to(np.float32(0), getattr(value, "shape", ()))
        as_floats[index] = all_parts[index]._replace(value=floats)
        if not hasattr(value, "shape"):  # choosing needs one, and a `Dataset` has none
            as_given[index] = as_floats[index]
    subjects = f"{caller}(select=)", f"{caller}(exclude=)"
    chosen = choose(as_floats, select, subjects[0], can_take, for_training=True)
    # A rule in `exclude=` may name a leaf by its real class or dtype.
    ids = {id(as_given[index].value) for index in indices}
    excluded = choose(as_given, exclude, subjects[1], lambda leaf: id(leaf) in ids)
    return [
        all_parts[index]
        for index in indices
        if np.any(chosen.get(index, False) & ~np.asarray(excluded.get(index, False)))
    ]


def refuse_lookalikes(
    all_parts: Sequence[Part],
    select: Selection,
    exclude: Selection,
    caller: str,
    can_take: Callable[[PyTree], bool],
) -> None:
    """Refuse another library's array, if it would be left out or lose its unit.

    One that JAX takes for metadata stays whole, so it may lie outside the choice.
    """
    metadata = []
    for index, part in enumerate(all_parts):
        if is_lookalike(type(part.value)) and part.is_leaf:
            if part.is_array:
                refuse_unit_or_mask(part.value, shown(part.path))
            else:
                metadata.append(index)
    for part in chosen_if_floats(
        all_parts, metadata, select, exclude, caller, can_take
    ):
        refuse_unit_or_mask(part.value, shown(part.path))
        raise lookalike_error(part.value, f"{caller}: {shown(part.path)}")
