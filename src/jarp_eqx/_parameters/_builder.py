"""`Builder`: from unconstrained values back to the model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._constraints._bounds import Bounds, check_bounds
from jarp_eqx._constraints._maps import Interval, ValueMap, is_outside
from jarp_eqx._constraints._starts import (
    Subject,
    error_at_entry,
    require_start,
    try_start,
)
from jarp_eqx._parameters._ties import ArrayType, Tie, blank, origins, tied_values
from jarp_eqx._partition._arrays import (
    as_plain_numpy,
    at_least_float32,
    eager_if_concrete,
    has_tracers,
    is_numeric,
    is_python_number,
    is_shaped,
    kind_rank,
    refuse_unit_or_mask,
)
from jarp_eqx._partition._metadata import Box
from jarp_eqx._partition._skeleton import Skeleton
from jarp_eqx._paths._entries import EntryMask
from jarp_eqx._paths._parts import RAW, NoWeights, Part, child_path, never, parts, shown
from jarp_eqx._ravel._stored import FORMAT, require_known_format
from jarp_eqx._text import Table, described, short
from jarp_eqx.tree._describe import value_cell

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """The static half of a `Builder`. Each dict goes by the paths of the model.

    Attributes:
        model: The model without its arrays.
        arrays: The type of every array of the model, in the model's order.
        params: The type of the unconstrained value of each free array.
        masks: The free entries of each array that is only partly free.
        ties: The ties, in the order in which they are filled.
        keys: The key in `params` of each free array.
        limits: The bounds that the fields declare for the fixed arrays.
        map_shapes: The shapes of the arrays in each map, such as its bounds.
    """

    model: Skeleton
    arrays: dict[str, ArrayType]
    params: dict[str, ArrayType]
    masks: dict[str, EntryMask]
    ties: Sequence[Tie]
    keys: dict[str, str]
    limits: dict[str, Bounds]
    map_shapes: dict[str, list[tuple[int, ...]]]

    @functools.cached_property
    def origins(self) -> dict[str, str]:
        return origins(self.ties)

    @functools.cached_property
    def outline(self) -> list[Part]:
        """The model's arrays, without their values, and its Python numbers."""

        def read(model: PyTree) -> list[Part]:
            return [
                part._replace(value=None) if part.is_array else part
                for part in parts(model, opens=never)
                if part.is_array or _could_have_been_fitted(part)
            ]

        stand_ins = [
            jax.ShapeDtypeStruct(shape, dtype if is_numeric(dtype) else np.float32)
            for shape, dtype in self.arrays.values()
        ]
        return self.model.inspect(stand_ins, read)

    @functools.cached_property
    def hidden(self) -> frozenset[str]:
        """The paths that lie in `repr=False` fields."""
        return frozenset(part.path for part in self.outline if part.is_hidden)

    def fill(self, values: Mapping[str, Array]) -> PyTree:
        return self.model.fill([values[path] for path in self.arrays])

    @functools.cached_property
    def _key(self) -> Box:
        model = self.model, self.model.for_jit, self.arrays
        free = self.params, list(map(str, self.keys.values())), self.masks
        checks = self.map_shapes, {p: x.key for p, x in self.limits.items()}
        return Box((model, free, self.ties, checks))

    def __hash__(self) -> int:
        return hash(self.model)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Recipe) and self._key == other._key)


def _could_have_been_fitted(part: Part) -> bool:
    """Whether this is a Python number in a place that may hold an array."""
    is_auto = part.declared is not None and part.declared.role == "auto"
    is_number = isinstance(part.value, float) or type(part.value) is int
    return is_number and (part.is_leaf or is_auto)


class Builder(NoWeights, Generic[_T]):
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

    # Optimisers and samplers annotate what they give back as any tree, not as a dict.
    def __call__(self, params: PyTree, /) -> _T:
        """Give the model in natural units, with each array in its own dtype.

        Args:
            params: A dict with the keys and shapes that `parameters` gave.

        Raises:
            ValueError: If a key is missing, extra or of another shape. For a batch of
                `params`, use `jax.vmap(build)`.
        """
        return self._recipe.fill(self._with_ties(self._untied(params)))

    def log_det(self, params: PyTree, /) -> jax.Array:
        """The log of the Jacobian determinant from `params` to the free natural values.

        A sampler's density is `log_p(build(params)) + build.log_det(params)`.

        Examples:
            >>> _, build = jarp.parameters({"k": jnp.ones(2)}, bounds={"k": (0, None)})
            >>> build.log_det({"k.raw": jnp.array([1.0, 2.0])})
            Array(3., dtype=float32)
        """
        by_path = self._by_path(params)
        dtype = at_least_float32(*(u.dtype for u in by_path.values()))
        total = jnp.zeros((), dtype)
        for path, u in by_path.items():
            for term in self._maps[path].log_det_terms(u) if path in self._maps else ():
                total += jnp.sum(term, dtype=dtype)
        return total

    def _untied(self, params: PyTree) -> dict[str, Array]:
        """The natural value of every array that is not tied, by path."""
        maps, by_path = self._maps, self._by_path(params)
        return self._with_fixed(
            {p: maps[p](u) if p in maps else u for p, u in by_path.items()}
        )

    def _with_fixed(self, free: Mapping[str, Array]) -> dict[str, Array]:
        """Add the fixed arrays and entries to the natural values of the free ones."""
        recipe = self._recipe
        values = {
            path: _in_dtype(x, recipe.arrays[path][1]) if is_python_number(x) else x
            for path, x in self._fixed.items()
        }
        for path, x in free.items():
            x, mask = _in_dtype(x, recipe.arrays[path][1]), recipe.masks.get(path)
            values[path] = x if mask is None else mask.put(x, values[path])
        return values

    def _with_ties(
        self, untied: Mapping[str, Array], *, checks_values: bool = True
    ) -> dict[str, Array]:
        """Every array of the model, by path."""
        recipe = self._recipe
        blanks = {path: blank(*recipe.arrays[path]) for path in recipe.origins}
        values = {**untied, **blanks}
        for tie in recipe.ties:
            for path, x in tied_values(tie, values, recipe.arrays, recipe.fill).items():
                # A copy of a fixed array is checked once, by `__check_init__`.
                is_computed = recipe.origins[path] not in self._fixed
                if checks_values and is_computed and path in self._maps:
                    x = self._checked_tie(path, x)
                values[path] = x
        return values

    def _checked_tie(self, path: str, x: Array) -> Array:
        """Give a tied array, or raise if it breaks its own bounds or transform."""
        value_map, name = self._maps[path], f"The tied value {shown(path)}"
        subject = Subject.of_array(name, x.shape, path in self._recipe.hidden)
        with eager_if_concrete((x, value_map)):
            if value_map.bounds is None:
                start = try_start(value_map, x)._replace(u=x)
                return require_start(start, value_map, x, subject)
            if has_tracers((x, value_map)):
                fault = "is outside its bounds. Change the tie, or widen the bounds."
                is_wrong = is_outside(x, value_map.bounds)
                return error_at_entry(x, is_wrong, subject, fault)
        check_bounds(value_map.bounds.bounds(), x, name, subject.is_hidden)
        return x

    def __check_init__(self) -> None:
        """Refuse a concrete fixed array outside its bounds. `replace` calls this."""
        recipe = self._recipe
        for path, bounds in recipe.limits.items():
            is_hidden = path in recipe.hidden
            check_bounds(bounds, self._fixed[path], f"fixed.{path}", is_hidden)
        self._check_copies_of_fixed()

    def _check_copies_of_fixed(self) -> None:
        recipe = self._recipe
        for path, origin in recipe.origins.items():
            if path in self._maps and origin in self._fixed:
                x, (shape, dtype) = self._fixed[origin], recipe.arrays[path]
                if has_values((x, self._maps[path])) and np.shape(x) == shape:
                    with eager_if_concrete(x):
                        self._checked_tie(path, jnp.asarray(x, dtype))

    def _check_own_shapes(self) -> None:
        """Refuse a batch of builders, which would broadcast against `params`."""
        recipe = self._recipe
        for path, x in self._fixed.items():
            if not (is_shaped(x) or is_python_number(x) or isinstance(x, jax.Ref)):
                raise TypeError(f"build: fixed.{path} is no array, but {short(x)}.")
            if np.shape(x) != recipe.arrays[path][0]:
                raise _wrong_shape(f"fixed.{path}", x, recipe.arrays[path][0])
        for path, shapes in recipe.map_shapes.items():
            for x, shape in zip(jax.tree.leaves(self._maps[path]), shapes, strict=True):
                if np.shape(x) != shape:
                    name = f"a bound, scale or transform of {shown(path)}"
                    raise _wrong_shape(name, x, shape)

    def _by_path(self, params: PyTree) -> dict[str, Array]:
        """Check `params`, and give its arrays by the paths of the model."""
        self._check_own_shapes()
        recipe, by_path = self._recipe, {}
        if not isinstance(params, Mapping):
            raise TypeError(
                f"build takes the dict from jarp.parameters, got {described(params)}. "
                "For a vector from ravel(params), pass structure.unravel(vector). For "
                "the solution of optimistix, pass its .value. For a model, call "
                "jarp.parameters(model) again."
            )
        if params.keys() != set(recipe.keys.values()):
            raise _wrong_keys(list(params), list(recipe.keys.values()))
        for path, (shape, dtype) in recipe.params.items():
            key = recipe.keys[path]
            refuse_unit_or_mask(params[key], f"build: {key!r}")
            value = as_plain_numpy(params[key])
            if isinstance(value, jax.ShapeDtypeStruct):
                raise ValueError(
                    f"build: {key!r} has no values. For the shapes of the model, use "
                    "filter_eval_shape(lambda build, p: build(p), build, params)."
                )
            if not eqx.is_array_like(value) or np.shape(value) != shape:
                raise ValueError(
                    f"build: {key!r} needs an array of shape {shape}, got "
                    f"{described(value)}. For a batch, use jax.vmap(build)."
                )
            if kind_rank(jnp.result_type(value)) > kind_rank(dtype):
                raise ValueError(
                    f"build: {key!r} needs {dtype} values, got {described(value)}. "
                    "Cast them."
                )
            by_path[path] = _in_dtype(value, dtype)
        return by_path

    def _rows(self) -> Iterator[tuple[object, ...]]:
        recipe = self._recipe
        sources = {
            path: place if isinstance(tie.source, str) else short(tie.source)
            for tie in recipe.ties
            for path, place in tie.targets
        }
        for part in recipe.outline:
            path = part.path
            if path not in recipe.arrays:
                kind = type(part.value).__name__
                value = kind if part.is_hidden else value_cell(part.value)
                yield shown(path), "not fitted", value, f"a Python {kind}"
                continue
            role, value = "free", short(jax.ShapeDtypeStruct(*recipe.arrays[path]))
            rule = str(self._maps.get(path, ""))
            if path in sources:
                role, rule = "tied", f"to {sources[path]}"
            elif mask := recipe.masks.get(path):
                role = f"{mask.count:,} free"
            elif path not in recipe.params:
                role = "fixed"
                value = value if part.is_hidden else value_cell(self._fixed[path])
            yield shown(path), role, value, rule

    def _table(self) -> Table:
        recipe = self._recipe
        num_free = sum(math.prod(shape) for shape, _ in recipe.params.values())
        num_tied = len(recipe.origins)
        num_fixed = len(recipe.arrays) - len(recipe.params) - num_tied
        summary = (
            f"Builder: {num_free:,} free entries; arrays fixed: {num_fixed:,}, "
            f"tied: {num_tied:,}"
        )
        header = "path", "role", "value", "rule"
        return Table(header, self._rows, len(recipe.outline), summary, num_numeric=0)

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
        limits = {path: bounds.sides for path, bounds in recipe.limits.items()}
        return load, (
            FORMAT,
            *(recipe.model, recipe.arrays, recipe.params, masks, ties),
            *(self._fixed, maps),
            *(recipe.keys, limits, recipe.map_shapes),
        )


def assemble(recipe: Recipe, children: Iterable[Any]) -> Builder[Any]:
    builder, (fixed, maps) = object.__new__(Builder), children
    for name, value in {"_recipe": recipe, "_fixed": fixed, "_maps": maps}.items():
        object.__setattr__(builder, name, value)
    return builder


def load(version: int, *fields: Any) -> Builder[Any]:
    """Open a pickled `Builder`. Pickles name this function: keep it here."""
    require_known_format("Builder", version)
    if version == 3:  # its `params` go by the bare paths, with no `.raw`
        fields = *fields, {path: path for path in fields[2]}, {}, {}
    model, arrays, params, masks, ties, fixed, maps, keys, limits, shapes = fields
    recipe = Recipe(
        model,
        arrays,
        params,
        {path: EntryMask(mask) for path, mask in masks.items()},
        [Tie(*tie) for tie in ties.value],
        keys,
        {path: Bounds(*sides) for path, sides in limits.items()},
        shapes,
    )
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


def has_values(tree: PyTree) -> bool:
    """Whether no array in a tree is traced or abstract."""
    is_abstract = (isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree))
    return not (has_tracers(tree) or any(is_abstract))


def _in_dtype(value: Any, dtype: np.dtype) -> Any:
    if isinstance(value, jax.Array | np.ndarray) and value.dtype == dtype:
        return value
    return jnp.array(value, jax.dtypes.canonicalize_dtype(dtype))


def _wrong_shape(name: str, array: Array, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"build: {name} has the shape {np.shape(array)}, where the model needs "
        f"{shape}. For a batch of builders, map over build too, as in "
        "jax.vmap(lambda build, params: build(params))(build, params)."
    )


def _wrong_keys(given: Sequence[str], wanted: Sequence[str]) -> ValueError:
    given_keys, wanted_keys = set(given), set(wanted)
    missing = [key for key in wanted if key not in given_keys]
    extra = [key for key in given if key not in wanted_keys]
    for key in extra:
        if (raw := child_path(key, RAW)) in wanted_keys:
            return ValueError(
                f"build takes {raw!r}, but got {key!r}. A key that ends in .raw holds "
                "the unconstrained form of a value with a bound, scale or transform, "
                "and not its natural value. For the params of a model, call "
                "jarp.parameters(model). For params that version 0.1.0 saved, see the "
                "migration in the changelog."
            )
    faults = [f"{key!r} is missing" for key in missing]
    faults += [f"{key!r} is no parameter" for key in extra]
    if len(faults) > 5:
        faults[5:] = ["..."]
    return ValueError(
        f"build: {', '.join(faults)}. Pass the keys of the params that came with this "
        "builder from jarp.parameters, and not the model."
    )
