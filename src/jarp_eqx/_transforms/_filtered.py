"""`filtered`: any JAX transform, on mixed trees."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from jarp_eqx._text import short
from jarp_eqx._transforms._cache import Cache
from jarp_eqx._transforms._program import named
from jarp_eqx._transforms._signature import name_of
from jarp_eqx.tree._data import flatten
from jarp_eqx.tree._diff import first_difference
from jarp_eqx.tree._skeleton import Skeleton, WeakSkeleton, split, split_leaves

_shared: Cache[Callable[..., Any]] = Cache()
_ARRAY = object()  # stands for an array in the arguments


def _is_metadata(leaf: Any) -> bool:
    return not eqx.is_array(leaf) and not isinstance(leaf, jax.Ref)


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


def _hide(result: Any, anchor_ids: set[int]) -> Any:
    """Turn metadata into leafless nodes, which pass through any transform."""

    def hide(leaf: Any) -> Any:
        return split(leaf)[1].weakened(anchor_ids) if _is_metadata(leaf) else leaf

    return jax.tree.map(hide, result)


def _reveal(result: Any) -> Any:
    def is_hidden(node: Any) -> bool:
        return isinstance(node, WeakSkeleton)

    return jax.tree.map(
        lambda node: node.fill(()) if is_hidden(node) else node,
        result,
        is_leaf=is_hidden,
    )


def _build(held: list[Any], skeleton: Skeleton) -> Callable[..., Any]:
    anchor_ids = set(map(id, skeleton.anchors()))
    weak = skeleton.weakened(anchor_ids)
    arrays = held + [_ARRAY] * (sum(skeleton.roles.is_array) - len(held))

    def on_arrays(*args: Any, **kwargs: Any) -> Any:
        (_, fn, _, _), (own_args, own_kwargs) = weak.fill(arrays)
        args = (*map(_restore, own_args, args), *args[len(own_args) :])
        kwargs = {k: _restore(own_kwargs.get(k), v) for k, v in kwargs.items()}
        return _hide(fn(*args, **kwargs), anchor_ids)

    (transform, fn, options, keyword_options), _ = skeleton.fill(arrays)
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
            refs = [isinstance(leaf, jax.Ref) for leaf in leaves]
            _, skeleton = split_leaves(leaves, treedef, also=refs)
            build = functools.partial(_build, held)
            cache = own if held else _shared
            transformed = cache.get(skeleton, tuple(map(id, held)), build)
            return _reveal(transformed(*_arrays_only(args), **_arrays_only(kwargs)))

        return functools.update_wrapper(call, fn, updated=())

    return lift
