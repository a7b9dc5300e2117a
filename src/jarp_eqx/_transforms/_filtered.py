"""`filtered`: any JAX transform, on mixed trees."""

import dataclasses
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jaxtyping import Array, PyTree

from jarp_eqx._partition._arrays import PyTreeDef, flatten
from jarp_eqx._partition._metadata import Box, detach
from jarp_eqx._partition._skeleton import (
    TRACED_TYPES,
    Skeleton,
    anchors,
    split,
    split_leaves,
)
from jarp_eqx._text import short
from jarp_eqx._transforms._program import find_program
from jarp_eqx._transforms._signatures import name_of, named, signature_parameters
from jarp_eqx._transforms._tracer_text import refuse_tracer_text

_ARRAY = object()  # marks where an argument has an array


def _is_metadata(leaf: object) -> bool:
    return not isinstance(leaf, TRACED_TYPES)


def _arrays_only(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: None if _is_metadata(leaf) else leaf, tree)


def _restore(treedef: PyTreeDef, leaves: Sequence[object], given: PyTree) -> PyTree:
    """Put the metadata of an argument back into what the transform made of it."""
    if all(leaf is _ARRAY for leaf in leaves):
        return given
    try:
        slots = treedef.flatten_up_to(given)
    except ValueError:
        raise ValueError(
            "The transform changed the structure of an argument that holds metadata, "
            f"to {short(given)}. Pass the metadata as an argument of its own."
        ) from None
    pairs = zip(leaves, slots, strict=True)
    return treedef.unflatten(new if old is _ARRAY else old for old, new in pairs)


@jax.tree_util.register_static
class _Hidden(Box):
    """Metadata in a result, as a leafless node that passes through any transform.

    The value is `(None, leaf)`, or `(position, None)` for a function among the call's
    metadata, which a cached trace must not keep alive.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<metadata {short(self.value[1] or '')}>"

    def reveal(self, metadata: Sequence[object]) -> object:
        position, leaf = self.value
        return detach(leaf) if position is None else metadata[position]


def _weakly(leaf: Any) -> Callable[[], object]:
    if not anchors(leaf):
        return functools.partial(detach, detach(leaf))
    is_method = type(leaf) is types.MethodType
    return weakref.WeakMethod(leaf) if is_method else weakref.ref(leaf)


class _Transformed:
    """The transform, applied once, so that JAX finds its own caches again.

    `filter_jit` reads the metadata of the call in progress. That would not do here,
    since JAX may run a custom derivative rule after the call has ended. So this keeps
    the metadata of the latest call, by weak references.
    """

    def __init__(
        self, setup: PyTree, skeleton: Skeleton, names: Sequence[int | str]
    ) -> None:
        transform, fn, options, keyword_options = setup
        self._held, _ = split(setup)
        self._roles, self._names = skeleton.roles, names
        self._setup, *rest = skeleton.treedef.children()
        self._arguments = [child for part in rest for child in part.children()]
        self.use(skeleton)

        def on_arrays(*args: PyTree, **kwargs: PyTree) -> PyTree:
            return self._run(args, kwargs)

        if known := signature_parameters(fn):  # for options that name arguments
            on_arrays.__signature__ = inspect.Signature(known)  # pyright: ignore[reportFunctionMemberAccess]
        named(on_arrays, name_of(fn))
        self.call = transform(on_arrays, *options, **keyword_options)

    def use(self, skeleton: Skeleton) -> None:
        self._metadata = list(map(_weakly, skeleton.metadata))

    def _run(self, args: Sequence[PyTree], kwargs: dict[str, PyTree]) -> PyTree:
        metadata = [get() for get in self._metadata]
        if any(leaf is None for leaf in metadata):
            raise ReferenceError(
                "JAX called a function of a filtered transform after it was freed. "
                "Keep the function, and those among its arguments, in variables."
            )
        marks = [_ARRAY] * (sum(self._roles.is_array) - len(self._held))
        leaves = iter(self._roles.interleave((*self._held, *marks, *metadata)))
        _, fn, _, _ = self._setup.unflatten(_take(leaves, self._setup))
        given: dict[Any, PyTree] = dict(enumerate(args)) | kwargs
        for name, treedef in zip(self._names, self._arguments, strict=True):
            own = _take(leaves, treedef)
            if name in given:
                given[name] = _restore(treedef, own, given[name])
        positions = {id(leaf): i for i, leaf in enumerate(metadata) if anchors(leaf)}

        def hide(leaf: object) -> object:
            if id(leaf) in positions:
                return _Hidden((positions[id(leaf)], None))
            return _Hidden((None, detach(leaf))) if _is_metadata(leaf) else leaf

        result = fn(*[given.pop(i) for i in range(len(args))], **given)
        refuse_tracer_text(*flatten(result))
        return jax.tree.map(hide, result)


def _take(leaves: Iterator[object], treedef: PyTreeDef) -> list[object]:
    return list(itertools.islice(leaves, treedef.num_leaves))


@dataclasses.dataclass(eq=False)
class _Held:
    """The arrays inside a function. The programs made for them die with this."""

    arrays: Sequence[Array]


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

    def lift(
        fn: Callable[..., Any], /, *options: object, **keyword_options: object
    ) -> Callable[..., Any]:
        setup = transform, fn, options, keyword_options
        held = _Held(())

        def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
            nonlocal held
            arrays, _ = split(setup)
            current = held
            if list(map(id, arrays)) != list(map(id, current.arrays)):
                current = held = _Held(arrays)
            leaves, treedef = flatten((setup, args, kwargs))
            traced = [not _is_metadata(leaf) for leaf in leaves]
            _, skeleton = split_leaves(leaves, treedef, also=traced)
            names = [*range(len(args)), *sorted(kwargs)]
            # As in JAX, each `obj.method` is a new function: `obj` may have changed.
            only_for: list[object] = [fn] if type(fn) is types.MethodType else []
            transformed = find_program(
                skeleton,
                filtered,
                lambda: _Transformed(setup, skeleton, names),
                only_for=[*only_for, current] if arrays else only_for,
            ).compiled
            transformed.use(skeleton)
            return jax.tree.map(
                lambda x: x.reveal(skeleton.metadata) if type(x) is _Hidden else x,
                transformed.call(*_arrays_only(args), **_arrays_only(kwargs)),
                is_leaf=lambda node: type(node) is _Hidden,
            )

        return functools.update_wrapper(call, fn, updated=())

    return lift
