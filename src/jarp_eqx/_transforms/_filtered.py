"""`filtered`: any JAX transform, on mixed trees."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jarp_eqx._text import short
from jarp_eqx._transforms._cache import Cache, bound_methods
from jarp_eqx._transforms._signature import name_of, named, parameters
from jarp_eqx.tree._data import flatten
from jarp_eqx.tree._diff import first_difference
from jarp_eqx.tree._skeleton import TRACED_TYPES, Skeleton, split, split_leaves

_shared: Cache[Callable[..., Any]] = Cache()
_ARRAY = object()  # stands for an array in the arguments


def _is_metadata(leaf: Any) -> bool:
    return not isinstance(leaf, TRACED_TYPES)


def _arrays_only(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: None if _is_metadata(leaf) else leaf, tree)


def _restore(original: Any, given: Any) -> Any:
    """Put the metadata of an argument back into what the transform made of it."""
    leaves, treedef = flatten(original)
    if all(leaf is _ARRAY for leaf in leaves):
        return given
    try:
        slots = treedef.flatten_up_to(given)
    except ValueError:
        raise ValueError(
            "The transform changed the structure of an argument that holds metadata: "
            f"{first_difference(original, given)}."
        ) from None
    pairs = zip(leaves, slots, strict=True)
    return treedef.unflatten(new if old is _ARRAY else old for old, new in pairs)


@jax.tree_util.register_static
class _Hidden:
    """Metadata in a result, as a leafless node that passes through any transform."""

    def __init__(self, value: Any, anchor_ids: set[int]) -> None:
        _, skeleton = split(value)
        self.key, self.skeleton = skeleton.key(), skeleton.weakened(anchor_ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hidden) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<metadata {short(self.skeleton.fill(()))}>"


def _reveal(result: Any) -> Any:
    return jax.tree.map(
        lambda node: node.skeleton.fill(()) if isinstance(node, _Hidden) else node,
        result,
        is_leaf=lambda node: isinstance(node, _Hidden),
    )


def _build(held: list[Any], skeleton: Skeleton) -> Callable[..., Any]:
    anchor_ids = set(map(id, skeleton.anchors()))
    weak = skeleton.weakened(anchor_ids)
    arrays = held + [_ARRAY] * (sum(skeleton.roles.is_array) - len(held))

    def hide(leaf: Any) -> Any:
        return _Hidden(leaf, anchor_ids) if _is_metadata(leaf) else leaf

    def on_arrays(*args: Any, **kwargs: Any) -> Any:
        (_, fn, _, _), (own_args, own_kwargs) = weak.fill(arrays)
        args = (*map(_restore, own_args, args), *args[len(own_args) :])
        kwargs = {k: _restore(own_kwargs.get(k), v) for k, v in kwargs.items()}
        return jax.tree.map(hide, fn(*args, **kwargs))

    (transform, fn, options, keyword_options), _ = skeleton.fill(arrays)
    if known := parameters(fn):  # for options that name arguments
        on_arrays.__signature__ = inspect.Signature(known)  # pyright: ignore[reportFunctionMemberAccess]
    return transform(named(on_arrays, name_of(fn)), *options, **keyword_options)


def filtered(
    transform: Callable[..., Callable[..., Any]], /
) -> Callable[..., Callable[..., Any]]:
    """Lift a JAX transform to functions whose arguments and results hold metadata.

    The transform sees the same arguments with `None` in place of metadata, so
    `argnums`, `in_axes` and `in_specs` mean what they usually do. Arrays inside the
    function itself, if it is a module, are closed over.

    Returns:
        A transform to call as the original: with a function, and any options.

    Examples:
        >>> def scale(x, unit):
        ...     return 1000 * x if unit == "km" else x, "m"
        >>> jarp.filtered(jax.vmap)(scale, in_axes=(0, None))(jnp.arange(2), "km")
        (Array([   0, 1000], dtype=int32), 'm')
    """
    if not callable(transform):
        raise TypeError(f"filtered takes a transform, got {short(transform)}.")

    def lift(fn: Any, /, *options: Any, **keyword_options: Any) -> Callable[..., Any]:
        setup = transform, fn, options, keyword_options
        # Closed-over arrays are part of the program, and must die with this wrapper.
        own: Cache[Callable[..., Any]] = Cache()

        def call(*args: Any, **kwargs: Any) -> Any:
            held, _ = split(setup)
            leaves, treedef = flatten((setup, (args, kwargs)))
            traced = [not _is_metadata(leaf) for leaf in leaves]
            _, skeleton = split_leaves(leaves, treedef, also=traced)
            build = functools.partial(_build, held)
            cache = own if held else _shared
            tag = tuple(map(id, held))
            transformed = cache.get(skeleton, tag, build, bound_methods([fn]))
            return _reveal(transformed(*_arrays_only(args), **_arrays_only(kwargs)))

        return functools.update_wrapper(call, fn, updated=())

    return lift
