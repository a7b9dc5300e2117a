"""Where each selected leaf lies in the flat vector."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jarp_eqx.tree._data import x64_is_on

Shape = tuple[int, ...]
Vector = ArrayLike | Sequence[float]  # with any batch axes in front


def is_complex(dtype: np.dtype) -> bool:
    return dtype.kind == "c"


@functools.cache
def is_integer(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.integer)


def promote(dtypes: Iterable[np.dtype], split_complex: bool) -> np.dtype:
    distinct = {
        np.finfo(dtype).dtype if split_complex and is_complex(dtype) else dtype
        for dtype in dtypes
    }
    try:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(*distinct or [float])
    except ValueError:
        raise TypeError(
            f"JAX has no common dtype for {', '.join(sorted(map(str, distinct)))}. "
            "Cast those leaves, or leave some out with `select`."
        ) from None


class Plan:
    """Shapes, dtypes and offsets. It is the static argument of the kernels."""

    def __init__(
        self,
        shapes: tuple[Shape, ...],
        dtypes: tuple[np.dtype, ...],
        split_complex: bool,
    ) -> None:
        self.shapes, self.dtypes = shapes, dtypes
        self.split_complex = split_complex and any(map(is_complex, dtypes))
        self.dtype = promote(dtypes, split_complex)
        self.is_split = tuple(split_complex and is_complex(dtype) for dtype in dtypes)
        self.sizes = tuple(
            math.prod(shape) * (2 if is_split else 1)
            for shape, is_split in zip(shapes, self.is_split, strict=True)
        )
        self.offsets = (0, *itertools.accumulate(self.sizes))
        self.size = self.offsets[-1]
        self.has_integers = any(map(is_integer, dtypes))
        self._key = shapes, dtypes, self.split_complex, self.dtype
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._key == other._key

    @functools.cached_property
    def alike(self) -> list[list[int]]:
        """The leaves' indices, grouped by shape and dtype, the largest group first."""
        groups = collections.defaultdict(list)
        for index, leaf_type in enumerate(zip(self.shapes, self.dtypes, strict=True)):
            groups[leaf_type].append(index)
        return sorted(groups.values(), key=len, reverse=True)

    @functools.cached_property
    def slices(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(self.offsets)))


@functools.lru_cache(maxsize=64)
def _shared_plan(
    shapes: tuple[Shape, ...],
    dtypes: tuple[np.dtype, ...],
    split_complex: bool,
    _x64: bool,
) -> Plan:
    return Plan(
        shapes, tuple(map(jax.dtypes.canonicalize_dtype, dtypes)), split_complex
    )


def plan_for(
    shapes: Iterable[Shape], dtypes: Iterable[np.dtype], split_complex: bool
) -> Plan:
    return _shared_plan(tuple(shapes), tuple(dtypes), split_complex, x64_is_on())
