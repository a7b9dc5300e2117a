"""`checkpoint`, and the blocks that read or replace it: `collect` and `inject`."""

import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.core
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import NUMBERS, abstract, from_numpy
from jarp_eqx._core._contexts import Mode, Watch, checkpoint_mode
from jarp_eqx._core._metadata import is_hashable
from jarp_eqx._core._partition import partition_with
from jarp_eqx._internals import is_tracing, staged_for
from jarp_eqx._text import described
from jarp_eqx.trace._blocks import block
from jarp_eqx.trace._host import Collector, HostCall, injectors, listening
from jarp_eqx.trace._injector import Injector
from jarp_eqx.trace._site import (
    Mark,
    Site,
    out_of_reach,
    replace_if,
    unwrap_key,
    wrap_key,
)

_T = TypeVar("_T")


def require_hashable(name: str, value: object, advice: str = "") -> None:
    if not is_hashable(value):
        raise TypeError(f"`{name}` must be hashable, got {described(value)}.{advice}")


def _site_of(
    value: PyTree, key: Hashable, collection: Hashable, is_traced: bool
) -> tuple[Site, list[Array]]:
    arrays, static = partition_with(value, (lambda _: [True]) if is_traced else None)
    arrays = [from_numpy(array, f"checkpoint {key!r}") for array in arrays]
    types = [abstract(jax.typeof(array)) for array in arrays]
    return Site(key, collection, static, types), arrays


def _replace(site: Site, arrays: list[Array], answer: Sequence[Array]) -> list[Array]:
    """Use the replacements of an `inject` block, if it says that it has them."""
    replaced, *replacements = answer
    if not isinstance(replaced, jax.core.Tracer) and not replaced:
        return arrays
    pairs = zip(replacements, map(unwrap_key, arrays), strict=True)
    chosen = [replace_if(replaced, new, old) for new, old in pairs]
    return list(map(wrap_key, chosen, site.types))


def _call_host(
    site: Site, arrays: list[Array], slot: int, *, answers: bool, records: bool
) -> list[Array]:
    from jarp_eqx.trace._checkpoint_primitive import checkpoint_p

    call = HostCall(site, slot, answers, records, staged_for() == "while_cond")
    answer = checkpoint_p.bind(*map(unwrap_key, arrays), call=call, batch=())
    return _replace(site, arrays, answer) if answers else arrays


def _with_injected_metadata(
    value: PyTree, key: Hashable, collection: Hashable, blocks: list[Injector]
) -> PyTree:
    """Replace the metadata, as only eager code can. The arrays follow as usual."""
    jax.effects_barrier()  # compiled checkpoints that came first go first
    for injector in blocks:
        if given := injector.peek(key, collection):
            return given.lend_metadata(value)
    return value


def _leave_marks(site: Site, watches: list[Watch], arrays: list[Array]) -> list[Array]:
    """Leave a mark for each tool: first those that replace, then those that read.

    The innermost `inject` comes last, so that it wins. The innermost `patch` comes
    first, since it is part of the function that an outer one edits.
    """
    from jarp_eqx.trace._mark_primitive import mark_p

    def marks(*tools: str) -> list[Mark]:
        return [Mark(site, watch) for watch in watches if watch.tool in tools]

    for mark in marks("inject"):
        if mark.watch.hidden_in:
            raise out_of_reach(mark, mark.watch.hidden_in)
        answer = mark_p.bind(np.False_, *map(unwrap_key, arrays), mark=mark)
        arrays = _replace(site, arrays, answer)
    for mark in marks("patch")[::-1] + marks("grad"):
        arrays = mark_p.bind(*arrays, mark=mark)
    for mark in marks("capture", "keys"):
        mark_p.bind(*arrays, mark=mark)
    return arrays


def checkpoint(value: _T, *, key: Hashable, collection: Hashable = None) -> _T:
    """Name a value, so that it can be read or replaced from outside, and return it.

    The transforms [`capture`][jarp_eqx.trace.capture], [`patch`][jarp_eqx.trace.patch]
    and [`grad`][jarp_eqx.trace.grad] find it by its key, as do the blocks
    [`collect`][jarp_eqx.trace.collect] and [`inject`][jarp_eqx.trace.inject]. With
    none of them active, this adds nothing to the program.

    Args:
        value: An array, or any mixed tree.
        key: The name under which it is found.
        collection: A group of checkpoints, to choose from.

    Examples:
        >>> jarp.trace.checkpoint(jnp.ones(1), key="h")
        Array([1.], dtype=float32)
    """
    require_hashable("key", key)
    require_hashable("collection", collection)
    slot, injects, watches = mode = checkpoint_mode.value
    if mode == Mode():
        return value
    watches = [watch for watch in watches if watch.wants(key, collection)]
    if slot is None and not watches:
        return value
    blocks = [block for block in injectors(slot) if block.watch.wants(key, collection)]
    is_number = isinstance(value, NUMBERS)
    if blocks and not is_tracing():
        value = _with_injected_metadata(value, key, collection, blocks)
    # A number is metadata, which a program cannot hold, so a lone one is traced. But an
    # int or a bool may steer Python, and stays as it is unless it is to be replaced.
    stays = isinstance(value, int) and not (
        blocks or any(watch.tool in ("inject", "patch") for watch in watches)
    )
    is_number = is_number and isinstance(value, NUMBERS)
    is_traced = is_number and bool(watches or (injects and not stays))
    site, given = _site_of(value, key, collection, is_traced)
    arrays = given
    if watches:
        if slot is not None and injects:
            arrays = _call_host(site, arrays, slot, answers=True, records=False)
        arrays = _leave_marks(site, watches, arrays)
    if slot is not None:
        answers = injects and not watches
        arrays = _call_host(site, arrays, slot, answers=answers, records=True)
    return cast(_T, value if stays or arrays is given else site.skeleton.fill(arrays))


@block
def collect(collection: Hashable = None) -> Iterator[dict[Hashable, list[PyTree]]]:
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
    require_hashable("collection", collection)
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
    for message in collector.warnings():
        warnings.warn(message, stacklevel=4)


@block
def inject(
    collection: Hashable = None, *, values: Mapping[Any, Sequence[PyTree]]
) -> Iterator[None]:
    """Replace the checkpoints that run inside the block, in compiled code too.

    No gradient reaches a value that was replaced. Inside a traced function, the
    values are built into the program, and gradients do reach them. In eager code,
    metadata is replaced too. Values that are left over give a warning.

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
    require_hashable("collection", collection)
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
    with active:
        yield
    injector.raise_error()
    for message in injector.warnings():
        warnings.warn(message, stacklevel=4)
