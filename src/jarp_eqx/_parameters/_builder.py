"""`Builder`: from unconstrained values back to the model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jarp_eqx._core._arrays import (
    AnyArray,
    at_least_float32,
    gathered,
    has_tracers,
    is_complex,
    is_concrete,
    kind_rank,
)
from jarp_eqx._core._bounds import (
    Interval,
    check_bounds,
    constrain,
    log_slopes,
    unconstrain,
)
from jarp_eqx._core._entries import (
    EntryMask,
)
from jarp_eqx._core._metadata import Box
from jarp_eqx._core._paths import shown
from jarp_eqx._core._skeleton import Skeleton
from jarp_eqx._parameters._ties import (
    ArrayType,
    Tie,
    fill_ties,
)
from jarp_eqx._ravel._stored import FORMAT, require_known_format
from jarp_eqx._text import Table, described, short
from jarp_eqx.tree._describe import value_cell
from jarp_eqx.tree._partition import combine

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """The static half of a `Builder`. Its dicts go by path."""

    model: Skeleton
    arrays: dict[str, ArrayType]  # every array of the model, in its order
    params: dict[str, ArrayType]
    masks: dict[str, EntryMask]  # of the arrays that are partly free
    ties: Sequence[Tie]

    @functools.cached_property
    def _key(self) -> Box:
        model = self.model, self.model.for_jit
        return Box((model, self.arrays, self.params, self.masks, self.ties))

    def __hash__(self) -> int:
        return hash(self.model)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Recipe) and self._key == other._key)


@jtu.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ValueMap:
    """From one unconstrained array to its natural value, in float32 at least."""

    scale: AnyArray | None = None  # 1 for the entries that have a bound
    bounds: Interval | None = None
    # Partitioned, since JAX must neither hash a transform nor trace its metadata.
    transform: tuple[list[Array], Skeleton] | None = None

    def __call__(self, u: Array) -> Array:
        if self.transform is not None:
            return combine(*self.transform)(u)
        x = u if self.scale is None else u * self.scale.astype(u.dtype)
        return x if self.bounds is None else constrain(x, self.bounds)

    def inverse(self, x: Array) -> tuple[Array, Array | bool]:
        """Also tells whether `x` is a value that the map can give."""
        rounding = max(4 * float(jnp.finfo(x.dtype).eps), 1e-4)
        if not is_complex(x.dtype):
            x = x.astype(at_least_float32(x.dtype))
        x, is_valid = jax.lax.convert_element_type(x, x.dtype), True  # not weak now
        if self.transform is not None:
            u = combine(*self.transform).inv(x)
            if jnp.shape(back := self(u)) != x.shape:
                return u, False
            # Near zero, what counts is how far the rounding of `u` can move the value.
            nearby = self(
                u
                + 16 * float(jnp.finfo(u.dtype).eps) * (1 + jnp.abs(u)).astype(u.dtype)
            )
            error, size, blur = (
                jnp.abs(y).max(initial=0) for y in (back - x, x, nearby - back)
            )
            return u, jnp.isfinite(u).all() & (error <= rounding * size + blur)
        if self.bounds is not None:
            x, is_valid = unconstrain(x, self.bounds)
        return x if self.scale is None else x / self.scale.astype(x.dtype), is_valid

    def range_error(self, subject: str, x: AnyArray, u: Array) -> ValueError:
        with jax.core.eval_context():
            given, back = (
                np.array2string(gathered(y), precision=4, threshold=8)
                for y in (x, self(u))
            )
        return ValueError(
            f"{subject} is {given}, which is not in the range of its transform: it "
            f"comes back as {back}. Use a value that the transform can give."
        )

    def check(self, x: Array, subject: str) -> None:
        """Refuse a concrete value that did not come from this map, and could not."""
        if self.bounds is not None:
            return check_bounds([(self.bounds.bounds(), x, subject)])
        with jax.core.eval_context():
            u, is_valid = self.inverse(x)
        if not gathered(is_valid):
            raise self.range_error(subject, x, u)

    def __str__(self) -> str:
        def text(array: Any, end: str = "") -> str:
            is_one = is_concrete(array) and array.size == 1
            return end if array is None else f"{array.item():g}" if is_one else "..."

        if self.transform is not None:
            skeleton = self.transform[1]
            node = skeleton.treedef.node_data()
            return f"by {(node[0] if node else type(skeleton.metadata[0])).__name__}"
        notes = [] if self.scale is None else [f"scale {text(self.scale)}"]
        if bounds := self.bounds:
            sides = text(bounds.lower, "-inf"), text(bounds.upper, "inf")
            notes.append("in [{}, {}]".format(*sides))
        return ", ".join(notes)

    def log_det_terms(self, u: Array) -> Iterator[Array]:
        if self.transform is not None:
            yield combine(*self.transform).log_abs_det_jacobian(u, self(u))
        if self.scale is not None and u.size:
            repeats = u.size // self.scale.size * (1 + is_complex(u.dtype))
            yield float(repeats) * jnp.log(self.scale)
        if self.bounds is not None:
            yield log_slopes(u, self.bounds)


class Builder(Generic[_T]):
    """Makes a model from any real values of its [`parameters`][jarp_eqx.parameters].

    It is a picklable PyTree, so pass it to any jit as an ordinary argument. Its leaves
    are the arrays that are not free, at `fixed.<path>`, and the bounds and scales.
    It prints as a table of what is free, fixed, bounded, transformed and tied.

    Examples:
        >>> line = {"slope": jnp.float32(2), "offset": jnp.float32(0)}
        >>> params, build = jarp.parameters(line, exclude="offset")
        >>> other = jarp.replace(build, {"fixed.offset": jnp.float32(5)})
        >>> jax.jit(lambda build: build(params))(other)
        {'offset': Array(5., dtype=float32), 'slope': Array(2., dtype=float32)}
    """

    __slots__ = ("__weakref__", "_fixed", "_maps", "_recipe")
    _recipe: Recipe
    _fixed: dict[str, Array]  # with the whole of each array that is partly free
    _maps: dict[str, ValueMap]  # for a tied array, what it is checked against

    def __init__(self) -> None:
        raise TypeError("A Builder comes from jarp.parameters(tree).")

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("A Builder is immutable; change a copy with jarp.replace.")

    __delattr__ = __setattr__

    def __call__(self, params: Mapping[str, ArrayLike], /) -> _T:
        """Give the model in natural units, with each array in its own dtype.

        Raises:
            ValueError: If a key is missing, extra or of another shape. For a batch,
                use `jax.vmap(build)`.
        """
        return self._build(params, checks_order=False)

    def _build(self, params: Mapping[str, ArrayLike], checks_order: bool) -> _T:
        recipe, maps, values = self._recipe, self._maps, dict(self._fixed)
        for path, u in self._checked(params).items():
            x = _in_dtype(maps[path](u), recipe.arrays[path][1]) if path in maps else u
            mask = recipe.masks.get(path)
            values[path] = x if mask is None else mask.put(x, values[path])

        def rebuild(values: Mapping[str, Array]) -> _T:
            return recipe.model.fill([values[p] for p in recipe.arrays])

        fill_ties(recipe.ties, values, recipe.arrays, rebuild, checks_order)
        for path in sorted(maps.keys() - recipe.params.keys()):
            if not has_tracers((values[path], maps[path])):
                maps[path].check(values[path], f"The tied value {path}")
        return rebuild(values)

    def log_det(self, params: Mapping[str, ArrayLike], /) -> jax.Array:
        """The log of the Jacobian determinant from `params` to the free natural values.

        A sampler's density is `log_p(build(params)) + build.log_det(params)`.

        Examples:
            >>> _, build = jarp.parameters({"k": jnp.ones(2)}, bounds={"k": (0, None)})
            >>> build.log_det({"k": jnp.array([1.0, 2.0])})
            Array(3., dtype=float32)
        """
        maps, checked = self._maps, self._checked(params)
        terms = [
            x for p in checked if p in maps for x in maps[p].log_det_terms(checked[p])
        ]
        dtype = at_least_float32(*(u.dtype for u in checked.values()))
        return sum((jnp.sum(x, dtype=dtype) for x in terms), jnp.zeros((), dtype))

    def _checked(self, params: Mapping[str, Any]) -> dict[str, Array]:
        types = self._recipe.params
        if not isinstance(params, Mapping):
            raise TypeError(
                f"build takes the dict from jarp.parameters, got {described(params)}. "
                "For a vector from ravel(params), pass structure.unravel(vector)."
            )
        if params.keys() != types.keys():
            faults = [f"{key!r} is missing" for key in types if key not in params]
            faults += [f"{key!r} is no parameter" for key in params if key not in types]
            raise ValueError(
                f"build: {', '.join(faults[:5])}{', ...' * (len(faults) > 5)}. Pass "
                "the keys from jarp.parameters, which select= and exclude= choose."
            )
        for path, (shape, dtype) in types.items():
            value = params[path]
            if isinstance(value, jax.ShapeDtypeStruct):
                raise ValueError(
                    f"build: {path!r} has no values. For the shapes of the model, use "
                    "filter_eval_shape(lambda build, p: build(p), build, params)."
                )
            if not eqx.is_array_like(value) or np.shape(value) != shape:
                raise ValueError(
                    f"build: {path!r} needs an array of shape {shape}, got "
                    f"{described(value)}. For a batch, use jax.vmap(build)."
                )
            if kind_rank(jnp.result_type(value)) > kind_rank(dtype):
                raise ValueError(
                    f"build: {path!r} needs {dtype} values, got {described(value)}. "
                    "Cast them."
                )
        return {path: _in_dtype(params[path], types[path][1]) for path in types}

    def _rows(self) -> Iterator[tuple[object, ...]]:
        recipe = self._recipe
        sources = {
            path: place if isinstance(tie.source, str) else short(tie.source)
            for tie in recipe.ties
            for path, place in tie.targets
        }
        for path, (shape, dtype) in recipe.arrays.items():
            role, value = "free", short(jax.ShapeDtypeStruct(shape, dtype))
            rule = str(self._maps.get(path, ""))
            if path in sources:
                role, rule = "tied", f"to {sources[path]}"
            elif mask := recipe.masks.get(path):
                role = f"{mask.indices.size:,} free"
            elif path not in recipe.params:
                role, value = "fixed", value_cell(self._fixed[path])
            yield shown(path), role, value, rule

    def _table(self) -> Table:
        recipe = self._recipe
        count = sum(math.prod(shape) for shape, _ in recipe.params.values())
        tied = sum(len(tie.targets) for tie in recipe.ties)
        summary = (
            f"Builder: {count:,} free entries; arrays fixed: "
            f"{len(recipe.arrays) - len(recipe.params) - tied:,}, tied: {tied:,}"
        )
        header = "path", "role", "value", "rule"
        return Table(header, self._rows, len(recipe.arrays), summary, num_numeric=0)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        recipe = self._recipe
        masks = {path: mask.mask() for path, mask in recipe.masks.items()}
        ties = Box(tuple(map(tuple, recipe.ties)))  # it pickles functions by name
        maps = {
            path: (x.scale, x.bounds and tuple(vars(x.bounds).values()), x.transform)
            for path, x in self._maps.items()
        }
        static = recipe.model, recipe.arrays, recipe.params, masks, ties
        return load, (FORMAT, *static, self._fixed, maps)


def assemble(recipe: Recipe, children: Iterable[Any]) -> Builder[Any]:
    builder, (fixed, maps) = object.__new__(Builder), children
    for name, value in {"_recipe": recipe, "_fixed": fixed, "_maps": maps}.items():
        object.__setattr__(builder, name, value)
    return builder


def check_ties(build: Builder[Any], params: Mapping[str, Array]) -> None:
    """Raise what `build` would, and refuse a tie that reads a value too early."""
    build._build(params, checks_order=True)


def load(version: int, *fields: Any) -> Builder[Any]:
    """Open a pickled `Builder`. Pickles name this function: keep it here."""
    require_known_format("Builder", version)
    model, arrays, params, masks, ties, fixed, maps = fields
    masks = {path: EntryMask(mask) for path, mask in masks.items()}
    recipe = Recipe(model, arrays, params, masks, [Tie(*tie) for tie in ties.value])
    maps = {
        path: ValueMap(scale, bounds and Interval(*bounds), transform)
        for path, (scale, bounds, transform) in maps.items()
    }
    return assemble(recipe, (fixed, maps))


jtu.register_pytree_with_keys(
    Builder,
    lambda b: (
        [(jtu.GetAttrKey("fixed"), b._fixed), (jtu.GetAttrKey("maps"), b._maps)],
        b._recipe,
    ),
    assemble,
    lambda b: ((b._fixed, b._maps), b._recipe),
)


def _in_dtype(value: Any, dtype: np.dtype) -> Any:
    if isinstance(value, jax.Array | np.ndarray) and value.dtype == dtype:
        return value
    return jnp.array(value, jax.dtypes.canonicalize_dtype(dtype))
