"""`checkpoint`, and what it leaves in a program for the active tools."""

from collections.abc import Hashable, Sequence
from typing import TypeVar, cast

import jax
import jax.core
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jarp_eqx._core._arrays import (
    NUMBERS,
    abstract,
    from_numpy,
)
from jarp_eqx._core._contexts import Mode, Request, checkpoint_mode
from jarp_eqx._core._metadata import is_hashable
from jarp_eqx._core._skeleton import partition
from jarp_eqx._internals import (
    is_in_while_condition,
    is_tracing,
    option_that_loses_checkpoints,
)
from jarp_eqx._text import described
from jarp_eqx.trace._host import HostCall, Injector, injectors
from jarp_eqx.trace._values import (
    CheckpointInfo,
    Mark,
    out_of_reach,
    replace_if,
    unwrap_key,
    wrap_key,
)

_T = TypeVar("_T")


def require_hashable(name: str, value: object, advice: str = "") -> None:
    if not is_hashable(value):
        raise TypeError(f"`{name}` must be hashable, got {described(value)}.{advice}")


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
    slot, _, requests = mode = checkpoint_mode.value
    if mode == Mode():
        return value
    requests = [request for request in requests if request.wants(key, collection)]
    if slot is None and not requests:
        return value
    return cast(_T, bind_checkpoint(value, key, collection, requests))


def _bind(*arrays: ArrayLike, action: Mark | HostCall) -> list[Array]:
    from jarp_eqx.trace._primitive import checkpoint_p  # loaded on first use

    return checkpoint_p.bind(*arrays, action=action)


def _take_apart(
    value: PyTree, key: Hashable, collection: Hashable, is_traced: bool
) -> tuple[CheckpointInfo, list[Array]]:
    arrays, static = partition(value, also=[True] if is_traced else None)
    arrays = [from_numpy(array, f"checkpoint {key!r}") for array in arrays]
    types = [abstract(jax.typeof(array)) for array in arrays]
    return CheckpointInfo(key, collection, static, types), arrays


def _use_answer(
    info: CheckpointInfo, arrays: list[Array], answer: Sequence[Array]
) -> list[Array]:
    """Use the replacements of an `inject` block, if it says that it has them."""
    replaced, *replacements = answer
    if not isinstance(replaced, jax.core.Tracer) and not replaced:
        return arrays
    pairs = zip(replacements, map(unwrap_key, arrays), strict=True)
    chosen = [replace_if(replaced, new, old) for new, old in pairs]
    return list(map(wrap_key, chosen, info.types))


def _call_host(
    info: CheckpointInfo,
    arrays: list[Array],
    slot: int,
    *,
    answers: bool,
    records: bool,
) -> list[Array]:
    call = HostCall(info, slot, answers, records, is_in_while_condition())
    answer = _bind(*map(unwrap_key, arrays), action=call)
    return _use_answer(info, arrays, answer) if answers else arrays


def _with_injected_metadata(
    value: PyTree, key: Hashable, collection: Hashable, blocks: list[Injector]
) -> PyTree:
    """Replace the metadata, as only eager code can. The arrays follow as usual."""
    jax.effects_barrier()  # compiled checkpoints that came first go first
    for injector in blocks:
        if given := injector.peek(key, collection):
            return given.replace_metadata_of(value)
    return value


def _leave_marks(
    info: CheckpointInfo, requests: list[Request], arrays: list[Array]
) -> list[Array]:
    """Leave a mark for each tool: first those that replace, then those that read.

    The innermost `inject` comes last, so that it wins. The innermost `patch` comes
    first, since it is part of the function that an outer one edits.
    """

    def marks(*tools: str) -> list[Mark]:
        return [Mark(info, request) for request in requests if request.tool in tools]

    for mark in marks("inject"):
        if mark.request.hidden_in:
            raise out_of_reach(mark, mark.request.hidden_in)
        answer = _bind(np.False_, *map(unwrap_key, arrays), action=mark)
        arrays = _use_answer(info, arrays, answer)
    for mark in marks("patch")[::-1] + marks("grad"):
        arrays = _bind(*arrays, action=mark)
    for mark in marks("capture", "keys"):
        _bind(*arrays, action=mark)
    return arrays


def bind_checkpoint(
    value: PyTree, key: Hashable, collection: Hashable, requests: list[Request]
) -> PyTree:
    """Run a checkpoint for the open blocks, and for the tools that asked for it."""
    if option := option_that_loses_checkpoints():
        raise RuntimeError(
            f"With the experimental option `{option}` on, JAX may drop or repeat "
            f"checkpoint {key!r}. Turn that option off to use the trace tools."
        )
    slot, injects, _ = checkpoint_mode.value
    blocks = [
        block for block in injectors(slot) if block.request.wants(key, collection)
    ]
    is_number = isinstance(value, NUMBERS)
    if blocks and not is_tracing():
        value = _with_injected_metadata(value, key, collection, blocks)
    # A number is metadata, which a program cannot hold, so a lone one is traced. But an
    # int or a bool may steer Python, and stays as it is unless it is to be replaced.
    stays = isinstance(value, int) and not (
        blocks or any(request.tool in ("inject", "patch") for request in requests)
    )
    is_number = is_number and isinstance(value, NUMBERS)
    is_traced = is_number and bool(requests or (injects and not stays))
    info, given = _take_apart(value, key, collection, is_traced)
    arrays = given
    if requests:
        if slot is not None and injects:
            arrays = _call_host(info, arrays, slot, answers=True, records=False)
        arrays = _leave_marks(info, requests, arrays)
    if slot is not None:
        answers = injects and not requests
        arrays = _call_host(info, arrays, slot, answers=answers, records=True)
    return value if stays or arrays is given else info.skeleton.fill(arrays)
