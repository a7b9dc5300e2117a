"""`capture`, `patch` and `grad`: pure transforms that act at checkpoints."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from jarp_eqx._core._contexts import Tool, Watch
from jarp_eqx._text import described, short
from jarp_eqx.trace._checkpoint import require_hashable
from jarp_eqx.trace._site import Mark, replace_if

if TYPE_CHECKING:
    from jarp_eqx.trace._edit import Edit
    from jarp_eqx.trace._evaluator import Rows
    from jarp_eqx.trace._traced import MarkedProgram

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Arrays = Sequence[Array]


def _transform(
    tool: Tool,
    f: Callable[_P, object],
    keys: Collection[Hashable] | None,
    collection: Hashable,
    run: Callable[["MarkedProgram"], _R],
) -> Callable[_P, _R]:
    """Make the function that traces `f` with marks at `keys`, and hands it to `run`."""
    if not callable(f):
        raise TypeError(f"{tool} takes a function first, got {described(f)}.")
    require_hashable("collection", collection)
    for key in keys or ():
        require_hashable("key", key, f" Pass several keys as {tool}(f, *keys).")

    def transformed(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        from jarp_eqx.trace._traced import MarkedProgram

        watch = Watch.new(tool, collection, keys)
        return run(MarkedProgram(functools.partial(f, *args, **kwargs), watch))

    return functools.update_wrapper(transformed, f, updated=())


def _record(
    _: None, mark: Mark, arrays: _Arrays, row: _Arrays
) -> tuple[_Arrays, _Arrays]:
    return arrays, arrays


def capture(
    f: Callable[_P, _R], /, *keys: Hashable, collection: Hashable = None
) -> Callable[_P, tuple[_R, dict[Hashable, PyTree]]]:
    """Make a function that returns the values at checkpoints beside `f`'s result.

    Args:
        f: A function that JAX can trace. It may take and return mixed trees.
        *keys: The checkpoints to return; every one if none is given.
        collection: Which collection to look in; `...` for all of them.

    Returns:
        A function that returns `(result, {key: values})`. Each array in `values` has
            a leading axis over the key's encounters, in the order of execution. Then
            come the axes of each `vmap` inside `f`, outermost first, and then its own.

    Examples:
        >>> def f(x):
        ...     for _ in range(3):
        ...         x = 2 * jarp.trace.checkpoint(x, key="h")
        ...     return x
        >>> result, values = jarp.trace.capture(f, "h")(jnp.array(1.0))
        >>> print(result, values["h"])
        8.0 [1. 2. 4.]
    """

    def run(traced: "MarkedProgram") -> tuple[_R, dict[Hashable, PyTree]]:
        result, values = traced.run(_record, OrderedDict())
        return result, traced.as_trees(values)

    return _transform("capture", f, keys or None, collection, run)


def _edit(
    edits: Mapping[Hashable, tuple["Edit", _Arrays]],
    mark: Mark,
    arrays: _Arrays,
    row: _Arrays,
) -> tuple[_Arrays, _Arrays]:
    edit, closed_over = edits[mark.site.key]
    pairs = zip(edit(*closed_over, *row, *arrays), arrays, strict=True)
    # The old array lends only its type and its devices.
    return [replace_if(True, new, jax.lax.stop_gradient(old)) for new, old in pairs], ()


def _takes_two(edit: Callable[..., object]) -> bool:
    try:
        inspect.signature(edit).bind("value", "n")
    except TypeError:
        return False
    except ValueError:  # Python cannot tell
        pass
    return True


def patch(
    f: Callable[_P, _R],
    /,
    edits: Mapping[Any, Callable[[PyTree, Array], PyTree]],
    *,
    collection: Hashable = None,
) -> Callable[_P, _R]:
    """Make a function that runs `f` with the values at some checkpoints edited.

    Gradients flow through an edit, and to what it closes over.

    Args:
        f: A function that JAX can trace. It may take and return mixed trees.
        edits: For each key, a function `edit(value, n)` that gives the new value, of
            the same structure and shapes. `n` is a traced integer that counts the
            key's encounters from 0. `value` has the axes of each `vmap` inside `f`.
        collection: Which collection to look in; `...` for all of them.

    Examples:
        >>> def f(x):
        ...     for _ in range(3):
        ...         x = 2 * jarp.trace.checkpoint(x, key="h")
        ...     return x
        >>> second_is_ten = lambda h, n: jnp.where(n == 1, 10.0, h)
        >>> print(jarp.trace.patch(f, {"h": second_is_ten})(jnp.array(1.0)))
        40.0
    """
    if not isinstance(edits, Mapping):
        raise TypeError(f"patch takes a dict of edits by key, got {described(edits)}.")
    edits = dict(edits)
    for key, edit in edits.items():
        if not _takes_two(edit):
            raise TypeError(
                f"patch: the edit for {key!r} must be a function of two arguments, "
                f"got {short(edit)}. Write `lambda value, n: new`."
            )

    def run(traced: "MarkedProgram") -> _R:
        from jarp_eqx.trace._edit import trace_edit

        programs, numbers = OrderedDict(), OrderedDict()
        for key, site in traced.sites.items():
            programs[key] = trace_edit(edits[key], site, traced.avals[key])
            numbers[key] = [jnp.arange(traced.counts[key], dtype=jnp.int32)]
        return traced.run(_edit, numbers, programs)[0]

    return _transform("patch", f, edits, collection, run)


def _add(_: None, mark: Mark, arrays: _Arrays, row: _Arrays) -> tuple[_Arrays, _Arrays]:
    pairs = zip(arrays, row, strict=True)
    return [x if zero.dtype == bool else x + zero for x, zero in pairs], ()


def grad(
    f: Callable[_P, ArrayLike], /, *keys: Hashable, collection: Hashable = None
) -> Callable[_P, dict[Hashable, PyTree]]:
    """Make a function that returns the gradients of `f` at its checkpoints.

    Args:
        f: A function that JAX can trace, and that returns a real scalar.
        *keys: The checkpoints to differentiate by; every one if none is given.
        collection: Which collection to look in; `...` for all of them.

    Returns:
        A function that returns `{key: gradients}`, shaped as the values of
            [`capture`][jarp_eqx.trace.capture] are. As in `jax.grad`, the gradient
            for an array of integers or PRNG keys has the dtype `float0`.

    Examples:
        >>> def f(x):
        ...     for _ in range(3):
        ...         x = 2 * jarp.trace.checkpoint(x, key="h")
        ...     return x
        >>> print(jarp.trace.grad(f, "h")(jnp.array(1.0))["h"])
        [8. 4. 2.]
    """

    def run(traced: "MarkedProgram") -> dict[Hashable, PyTree]:
        def scalar(zeros: "Rows") -> ArrayLike:
            result, _ = traced.run(_add, zeros)
            if not isinstance(result, float) and not (
                eqx.is_inexact_array(result) and result.ndim == 0
            ):
                raise TypeError(
                    "grad needs a function that returns one floating-point scalar, got "
                    f"{short(result)}. Return a loss, a sum or one element."
                )
            return result

        return traced.as_trees(jax.grad(scalar, allow_int=True)(traced.zeros()))

    return _transform("grad", f, keys or None, collection, run)
