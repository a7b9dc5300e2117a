"""The errors for a checkpoint that a tool cannot reach, or that JAX would miscount."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator

from jarp_eqx.trace._contexts import Tool
from jarp_eqx.trace._jax_internals import construct_text, refused_by

_USE_MAP = "Use jax.lax.map in place of vmap, or move the checkpoint out."

# What the user can do about each refusal of a checkpoint's effects by JAX.
_EXPLANATIONS = {
    "devices": (
        "collect and inject call the host in order, which JAX cannot do from a program "
        "on several devices. Use trace.capture or trace.patch, which keep shardings."
    ),
    "cond": (
        "A checkpoint is inside a `cond` or `switch` that vmap batches. That runs "
        "every branch for every element, so the block would meet values of branches "
        f"that are not taken. {_USE_MAP}"
    ),
    "while_loop": (
        "A checkpoint is inside a `while_loop` whose condition vmap batches. That runs "
        "until the last element has finished, so the block would meet values of steps "
        f"that do not count. {_USE_MAP}"
    ),
    "composite": (
        "A compiled jax.lax.composite cannot call the host, as a checkpoint in it does "
        "inside collect or inject. Use jarp.composite, or move the checkpoint out."
    ),
}


@contextlib.contextmanager
def explaining_refusals() -> Iterator[None]:
    """In a block, reword JAX's errors about effects as errors about checkpoints."""
    try:
        yield
    except Exception as error:
        construct = refused_by(error)
        if construct is None:
            raise
        raise ValueError(_EXPLANATIONS[construct]) from error


def listed(keys: Iterable[Hashable]) -> str:
    return ", ".join(sorted(map(repr, keys)))


def out_of_reach(tool: Tool, key: Hashable, construct: str | None) -> RuntimeError:
    """The error for a mark in a construct whose runs cannot be counted beforehand."""
    if construct is None:
        place = "an operation that hides its program"
    else:
        place = construct_text(construct)
    if tool == "inject":
        return RuntimeError(
            "inject inside a traced function cannot count the runs of checkpoint "
            f"{key!r}, which is inside {place}. Put the block outside every "
            "transform, or inside that function."
        )
    return RuntimeError(
        f"{tool} cannot reach checkpoint {key!r}, which is inside {place}. Move the "
        "checkpoint out of it, apply the transform to the function inside it, or use "
        "the blocks trace.collect and trace.inject."
    )


def in_batched_control_flow(
    tool: Tool, keys: Iterable[Hashable] | None, construct: str
) -> RuntimeError:
    """The error for a mark that `vmap` has refused, without saying which it was."""
    which = "" if keys is None else f" ({listed(keys)})"
    return RuntimeError(
        f"{tool} cannot reach a checkpoint{which} that is inside `{construct}` under "
        f"vmap. Move the checkpoint out of it, or use jax.lax.map in place of vmap, "
        "with the blocks trace.collect and trace.inject."
    )
