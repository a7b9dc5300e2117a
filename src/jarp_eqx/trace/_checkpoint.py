"""`checkpoint`, and what it leaves in a program for the active tools."""

from collections.abc import Hashable, Sequence
from typing import TypeVar, cast

import jax
import jax.core
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jarp_eqx._internals import is_tracing
from jarp_eqx._partition._arrays import NUMBERS, abstract, from_numpy
from jarp_eqx._partition._metadata import is_hashable
from jarp_eqx._partition._skeleton import partition
from jarp_eqx._paths._parts import never, parts
from jarp_eqx._text import described
from jarp_eqx._transforms._tracer_text import TRACER_TEXT, TracerInText
from jarp_eqx.trace._contexts import Request, Tool, checkpoint_mode
from jarp_eqx.trace._errors import out_of_reach
from jarp_eqx.trace._host import HostCall, HostTool, Injector, injectors
from jarp_eqx.trace._jax_internals import (
    is_folding_constants,
    option_that_loses_checkpoints,
)
from jarp_eqx.trace._values import (
    CheckpointInfo,
    Mark,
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
    [`collect`][jarp_eqx.trace.collect] and [`inject`][jarp_eqx.trace.inject]. While
    none of them is active, a checkpoint adds nothing to the program.

    Args:
        value: An array, or a tree of arrays and metadata.
        key: The name of the value.
        collection: The name of a group of checkpoints. A tool sees this checkpoint
            only if it is given the same `collection`, or `...`.

    Examples:
        >>> jarp.trace.checkpoint(jnp.ones(1), key="h")
        Array([1.], dtype=float32)
    """
    require_hashable("key", key)
    require_hashable("collection", collection)
    mode = checkpoint_mode.value
    if mode.on_checkpoint:
        mode.on_checkpoint(key, collection)
    requests = [request for request in mode.requests if request.wants(key, collection)]
    if mode.slot is None and not requests:
        return value
    if TRACER_TEXT.search(str(key)):
        raise TracerInText(
            f"A traced value was formatted into the checkpoint key {key!r}. In a loop, "
            "use one key for all steps: the tools keep the steps apart."
        )
    if option := option_that_loses_checkpoints():
        raise RuntimeError(
            f"With the experimental option `{option}` on, JAX may drop or repeat "
            f"checkpoint {key!r}. Turn that option off to use the trace tools."
        )
    if mode.in_fold or is_folding_constants():
        raise RuntimeError(
            f"Checkpoint {key!r} is inside trace.fold or jax.ensure_compile_time_eval, "
            "so it would run when the function is traced, and not at each call. Move "
            "the checkpoint out of that block."
        )
    return cast(_T, _run_checkpoint(value, key, collection, requests))


def _bind(*arrays: ArrayLike, action: Mark | HostCall) -> list[Array]:
    from jarp_eqx.trace._primitive import checkpoint_p  # loaded on first use

    return checkpoint_p.bind(*arrays, action=action)


def _run_checkpoint(
    value: PyTree, key: Hashable, collection: Hashable, requests: list[Request]
) -> PyTree:
    """Run a checkpoint for the open blocks, and for the tools that asked for it."""
    mode = checkpoint_mode.value
    blocks = [b for b in injectors(mode.slot) if b.request.wants(key, collection)]
    is_number = isinstance(value, NUMBERS)
    if blocks and not is_tracing():
        value = _with_injected_metadata(value, key, collection, blocks)
        is_number = is_number and isinstance(value, NUMBERS)  # not a 5 in place of None

    # A Python number is metadata, which a tool cannot stack or replace in a program. So
    # a value that is just a number becomes an array. The caller may use an int or a
    # bool as a shape or in an `if`, so it gets the original back unless a tool replaces
    # this key.
    may_be_replaced = blocks or any(r.tool in ("inject", "patch") for r in requests)
    is_handed_back = isinstance(value, int) and not may_be_replaced
    needs_array = bool(requests) or (mode.injects and not is_handed_back)
    is_traced_number = is_number and needs_array
    info, original = _take_apart(value, key, collection, is_traced_number)

    # `inject` goes before the transforms, and `collect` records their result.
    arrays = original
    if mode.injects:
        answer = _call_host(info, "inject", arrays)
        arrays = _use_answer(info, arrays, answer)
    arrays = _leave_marks(info, requests, arrays)
    if mode.collects:
        _call_host(info, "collect", arrays)

    if is_handed_back or arrays is original:
        return value
    return info.skeleton.fill(arrays)


def _with_injected_metadata(
    value: PyTree, key: Hashable, collection: Hashable, blocks: list[Injector]
) -> PyTree:
    """Give `value` the metadata of its replacement. Its arrays are replaced later."""
    jax.effects_barrier()  # compiled checkpoints that came first get their values first
    for injector in blocks:
        if replacement := injector.peek(key, collection):
            return replacement.replace_metadata_of(value)
    return value


def _take_apart(
    value: PyTree, key: Hashable, collection: Hashable, is_traced_number: bool
) -> tuple[CheckpointInfo, list[Array]]:
    arrays, skeleton = partition(value, also=[True] if is_traced_number else None)
    try:
        arrays = [from_numpy(array, f"checkpoint {key!r}") for array in arrays]
    except ValueError:  # the message shows the number, which may be a hidden field's
        if any(part.is_hidden for part in parts(value, opens=never)):
            raise ValueError(
                f"checkpoint {key!r}: a NumPy value does not fit 32 bits. Enable "
                "64-bit types with jax.config.update('jax_enable_x64', True)."
            ) from None
        raise
    types = [abstract(jax.typeof(array)) for array in arrays]
    return CheckpointInfo(key, collection, skeleton, types), arrays


def _call_host(
    info: CheckpointInfo, tool: HostTool, arrays: list[Array]
) -> list[Array]:
    call = HostCall(info, tool, checkpoint_mode.value.slot)
    return _bind(*map(unwrap_key, arrays), action=call)


def _leave_marks(
    info: CheckpointInfo, requests: list[Request], arrays: list[Array]
) -> list[Array]:
    """Leave a mark for each tool: first those that replace, then those that read.

    The innermost `inject` comes last, so that it wins. The innermost `patch` comes
    first, since it is part of the function that an outer one edits.
    """

    def marks(tool: Tool) -> list[Mark]:
        return [Mark(info, request) for request in requests if request.tool == tool]

    for mark in marks("inject"):
        if mark.request.hidden_in:
            raise out_of_reach("inject", info.key, mark.request.hidden_in)
        # The first operand is the flag "replaced". A mark returns its operands, so the
        # flag stays false if `inject` has no value for this encounter.
        answer = _bind(np.False_, *map(unwrap_key, arrays), action=mark)
        arrays = _use_answer(info, arrays, answer)
    for mark in marks("patch")[::-1] + marks("grad"):
        arrays = _bind(*arrays, action=mark)
    for mark in marks("capture"):
        _bind(*arrays, action=mark)
    return arrays


def _use_answer(
    info: CheckpointInfo, arrays: list[Array], answer: Sequence[Array]
) -> list[Array]:
    """Choose between `arrays` and the answer of `inject`: a flag, then new arrays."""
    is_replaced, *replacements = answer
    if not isinstance(is_replaced, jax.core.Tracer) and not is_replaced:
        return arrays
    pairs = zip(replacements, map(unwrap_key, arrays), strict=True)
    chosen = [replace_if(is_replaced, new, old) for new, old in pairs]
    return list(map(wrap_key, chosen, info.types))
