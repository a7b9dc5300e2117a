"""`checkpoint`, and the blocks that read or replace it: `collect` and `inject`."""

import threading
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.core

from jarp_eqx._text import described
from jarp_eqx._tracing import Mode, checkpoint_mode, is_tracing
from jarp_eqx.trace._blocks import block
from jarp_eqx.trace._host import Collector, listening
from jarp_eqx.trace._injector import Injector, uncountable
from jarp_eqx.trace._site import Site, choose, unwrap_key, wrap_key
from jarp_eqx.tree._data import abstract, from_numpy
from jarp_eqx.tree._metadata import is_hashable
from jarp_eqx.tree._partition import partition, partition_with

_T = TypeVar("_T")


class _Open(threading.local):
    def __init__(self) -> None:
        self.injectors: list[Injector] = []


_open = _Open()


def _require_hashable(name: str, value: Any) -> None:
    if not is_hashable(value):
        raise TypeError(f"`{name}` must be hashable, got {described(value)}.")


def _pass_through(
    arrays: list[Any], site: Site, slot: int | None, answers: bool
) -> Any:
    from jarp_eqx.trace._checkpoint_primitive import checkpoint_p

    raw = list(map(unwrap_key, arrays))
    results = checkpoint_p.bind(*raw, site=site, slot=slot, answers=answers, batch=())
    if not answers:
        return arrays
    replaced, *replacements = results
    if not isinstance(replaced, jax.core.Tracer) and not replaced:
        return arrays
    pairs = zip(jax.lax.stop_gradient(replacements), raw, strict=True)
    chosen = [choose(replaced, new, old) for new, old in pairs]
    return list(map(wrap_key, chosen, site.types))


def _site_of(
    value: Any, key: Hashable, collection: Hashable, may_inject: bool
) -> tuple[Site, list[Any]]:
    arrays, static = partition(value)
    site = Site(key, collection, static.skeleton, ())
    # A number is metadata, which a program cannot replace, so a lone one is traced.
    # But an int or a bool may steer Python, and stays as it is unless it is wanted.
    if may_inject and (
        isinstance(value, float | complex)
        or (isinstance(value, int) and any(i.wants(site) for i in _open.injectors))
    ):
        arrays, static = partition_with(value, lambda _: [True])
    arrays = [from_numpy(array, f"checkpoint {key!r}") for array in arrays]
    types = [abstract(jax.typeof(array)) for array in arrays]
    return Site(key, collection, static.skeleton, types), arrays


def checkpoint(value: _T, *, key: Hashable, collection: Hashable = None) -> _T:
    """Mark a value that [`collect`][jarp_eqx.trace.collect] can read, and return it.

    [`inject`][jarp_eqx.trace.inject] can replace it. With no block active, this
    adds nothing to the program.

    Args:
        value: An array, or any mixed tree.
        key: The name under which blocks find it.
        collection: A group of checkpoints, for blocks to choose from.

    Examples:
        >>> jarp.trace.checkpoint(jnp.ones(1), key="h")
        Array([1.], dtype=float32)
    """
    _require_hashable("key", key)
    _require_hashable("collection", collection)
    slot, injects, builds_in = now = checkpoint_mode.value
    if now == Mode():
        return value
    site, given = _site_of(value, key, collection, may_inject=injects or builds_in)
    arrays = given
    for injector in _open.injectors:
        if injector.hidden_in and injector.has_more(site):
            raise uncountable(key, injector.hidden_in)
    if builds_in:
        arrays = _pass_through(arrays, site, None, answers=True)
    if slot is not None:
        arrays = _pass_through(arrays, site, slot, answers=injects)
    return value if arrays is given else site.skeleton.fill(arrays)


@block
def collect(collection: Hashable = None) -> Iterator[dict[Any, list[Any]]]:
    """Record the checkpoints that run inside the block, in compiled code too.

    Args:
        collection: Which collection to record; `...` for all of them.

    Yields:
        A dict from each key to its values, in the order of execution, with NumPy
            arrays for JAX's. It is complete when the block ends.

    Examples:
        >>> @jax.jit
        ... def f(x):
        ...     h = jarp.trace.checkpoint(x + 1, key="h")
        ...     return h * h
        >>> with jarp.trace.collect() as got:
        ...     print(f(2))
        9
        >>> got
        {'h': [array(3, dtype=int32)]}
    """
    _require_hashable("collection", collection)
    if is_tracing():
        raise RuntimeError(
            "collect cannot be used inside a traced function, where no value exists "
            "yet. Put the block around the call of the jitted or transformed function."
        )
    collector = Collector(collection)
    try:
        with listening(collector):
            yield collector.values
    finally:
        collector.flush()


@block
def inject(
    collection: Hashable = None, *, values: Mapping[Any, Sequence[Any]]
) -> Iterator[None]:
    """Replace the checkpoints that run inside the block, in compiled code too.

    Gradients stop at an injected value. Inside a traced function, the values are
    built into the program.

    Args:
        collection: Which collection to replace in; `...` for all of them.
        values: For each key, the values for its encounters in order. Later
            encounters are left alone. A dict from `collect` replays its run.

    Raises:
        ValueError: If a value has the wrong shape or structure. For compiled code,
            that is when the block ends.

    Examples:
        >>> f = jax.jit(lambda x: jarp.trace.checkpoint(x + 1, key="h") ** 2)
        >>> with jarp.trace.inject(values={"h": [5.0]}):
        ...     print(f(2.0), f(2.0))
        25.0 9.0
    """
    _require_hashable("collection", collection)
    if not isinstance(values, Mapping):
        raise TypeError(f"`values` must map keys to lists, got {described(values)}.")
    for key, items in values.items():
        if not isinstance(items, list | tuple):
            raise TypeError(
                f"values[{key!r}] must be a list with a value for each encounter, got "
                f"{described(items)}. For one encounter, write [value]."
            )
    injector = Injector(collection, values)
    if is_tracing():
        from jarp_eqx.trace._built_in import building_in

        active = building_in(injector)
    else:
        active = listening(injector)
    _open.injectors.append(injector)
    try:
        with active:
            yield
    finally:
        _open.injectors.remove(injector)
    injector.raise_error()
    if unmatched := injector.unmatched():
        warnings.warn(
            f"inject: no checkpoint in collection {collection!r} had the key "
            f"{', '.join(map(repr, unmatched))}.",
            stacklevel=4,
        )
