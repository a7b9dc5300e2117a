"""The errors for a checkpoint that a tool cannot reach, or that JAX would miscount."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator

from jarp_eqx._core._contexts import Tool
from jarp_eqx._internals import construct_text, refused_by

_USE_A_BLOCK = (
    "Move the checkpoint out of it, apply the transform to the function inside it, "
    "or use the blocks trace.collect and trace.inject."
)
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
        f"{tool} cannot reach checkpoint {key!r}, which is inside {place}. "
        f"{_USE_A_BLOCK}"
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


def evaluated_at_trace_time(key: Hashable) -> RuntimeError:
    return RuntimeError(
        f"Checkpoint {key!r} is inside trace.fold or jax.ensure_compile_time_eval, so "
        "it would run when the function is traced, and not at each call. Move the "
        "checkpoint out of that block."
    )


def hoisted_from_scan(key: Hashable, construct: str) -> RuntimeError:
    return RuntimeError(
        f"Checkpoint {key!r} is the same at each step of a scan and is inside "
        f"{construct}, so under differentiation JAX would run it only once. Move it "
        f"out of the scan or of {construct}, or use JAX 0.12.2 or later."
    )


def in_split_loop(key: Hashable) -> RuntimeError:
    return RuntimeError(
        f"Checkpoint {key!r} is inside a `while_loop` that JAX may run twice, or too "
        "seldom, as it does under linearize, and under grad of jax.checkpoint or of a "
        "scan. Use a scan in place of the `while_loop`, or look at the function "
        "without differentiating it."
    )


def in_backward_pass(key: Hashable) -> RuntimeError:
    return RuntimeError(
        f"Checkpoint {key!r} runs in the backward pass of a custom derivative, as when "
        "diffrax repeats a solve. A block cannot tell which encounter of the forward "
        "pass that repeats. Use the block on the function without its gradient. To "
        "differentiate with another value, pass that value to the function."
    )


def edit_under_derivative(tool: Tool, key: Hashable) -> RuntimeError:
    return RuntimeError(
        f"{tool} cannot act on checkpoint {key!r}, since the function "
        "differentiates through it. Put patch inside the differentiation, as in "
        "jax.grad(trace.patch(f, edits)) or trace.grad(trace.patch(f, edits)). For "
        "a gradient at the checkpoint, let the edit add an array, and "
        "differentiate with respect to that."
    )
