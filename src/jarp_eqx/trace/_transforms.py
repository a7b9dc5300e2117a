"""`capture`, `patch` and `grad`: pure transforms that act at checkpoints."""

import functools
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import Jaxpr
from jaxtyping import Array, ArrayLike, PyTree

from jarp_eqx._partition._metadata import fingerprint
from jarp_eqx._text import described, noting, short
from jarp_eqx._transforms._tracing import posing_as
from jarp_eqx.trace._checkpoint import require_hashable
from jarp_eqx.trace._contexts import Request, Tool
from jarp_eqx.trace._values import (
    CheckpointInfo,
    Mark,
    Replacement,
    replace_if,
    wrap_key,
)

if TYPE_CHECKING:
    from jarp_eqx.trace._evaluator import ArraysByKey, MarkedProgram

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
        from jarp_eqx.trace._evaluator import MarkedProgram

        request = Request.new(tool, collection, keys)
        return run(MarkedProgram(functools.partial(f, *args, **kwargs), request))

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
        f: A function that JAX can trace. It may take and return metadata too.
        *keys: The checkpoints to return. With no keys, all are returned.
        collection: The collection to look in, or `...` for all of them.

    Returns:
        A function that returns `(result, {key: values})`. A checkpoint may run several
            times, so its arrays are stacked along a new first axis, in the order of
            execution. Each `vmap` inside `f` adds an axis after that, outermost first.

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


@jax.tree_util.register_static
class _Edit:
    """What an edit computes, apart from the arrays that it closes over.

    This is part of JAX's cache keys. A key made of the edit's function would miss a
    closed-over variable that has changed, and each new lambda would be compiled again.
    So the edit is traced on every call, and two edits are equal if their jaxprs are.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._jaxpr, self._key = jaxpr, _operations(jaxpr)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Edit) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __call__(self, *operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self._jaxpr, (), *operands)


def _operations(jaxpr: Jaxpr) -> Hashable:
    """A key that is equal for jaxprs that differ only in the names of variables."""
    defined = itertools.chain(jaxpr.invars, *(e.outvars for e in jaxpr.eqns))
    numbers = {var: number for number, var in enumerate(defined)}

    def name(atom: "core.Var | core.Literal") -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers[atom]

    def names(atoms: Sequence["core.Var | core.Literal"]) -> Hashable:
        return tuple(map(name, atoms))

    steps = ((e.primitive, names(e.invars), fingerprint(e.params)) for e in jaxpr.eqns)
    return names(jaxpr.invars), *steps, names(jaxpr.outvars)


def _trace_edit(
    edit: Callable[[PyTree, Array], PyTree],
    info: CheckpointInfo,
    avals: Sequence[jax.core.ShapedArray],
) -> tuple[_Edit, list[Array]]:
    """Return `(traced, closed_over)`, for `traced(*closed_over, n, *arrays)`."""

    def on_arrays(n: Array, *arrays: Array) -> list[Array]:
        new = Replacement(edit(info.skeleton.fill(arrays), n))
        fitted = new.arrays_for(info, f"patch: the result of the edit for {info.key!r}")
        return list(map(wrap_key, fitted, info.types))

    types = [jax.ShapeDtypeStruct((), jnp.int32), *avals]
    names = ["n", *(f"value (its array {i})" for i in range(len(avals)))]
    note = (
        f"The edit for {info.key!r} gets a traced value and a traced `n`. Choose "
        "with jnp.where(n == 1, new, value), and index only JAX arrays with `n`."
    )
    with noting(note, jax.errors.JAXTypeError):
        traced = jax.make_jaxpr(posing_as(edit, on_arrays, names))(*types)
    closed_over = list(traced.consts)

    def on_all(consts: list[Array], *operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, consts, *operands)

    return _Edit(jax.make_jaxpr(on_all)(closed_over, *types).jaxpr), closed_over


def _apply_edit(
    edits: Mapping[Hashable, tuple[_Edit, _Arrays]],
    mark: Mark,
    arrays: _Arrays,
    row: _Arrays,
) -> tuple[_Arrays, _Arrays]:
    edit, closed_over = edits[mark.info.key]
    pairs = zip(edit(*closed_over, *row, *arrays), arrays, strict=True)
    # The result takes the weak type and the sharding of the old array.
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
        f: A function that JAX can trace. It may take and return metadata too.
        edits: For each key, a function `edit(value, n)` that returns the new value,
            with the same structure and shapes. `n` is a traced integer: 0 the first
            time that the checkpoint runs, 1 the second time, and so on. Under a
            `vmap` inside `f`, `value` is the whole batch.
        collection: The collection to look in, or `...` for all of them.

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
        programs, numbers = OrderedDict(), OrderedDict()
        for key, info in traced.infos.items():
            programs[key] = _trace_edit(edits[key], info, traced.avals[key])
            numbers[key] = [jnp.arange(traced.counts[key], dtype=jnp.int32)]
        return traced.run(_apply_edit, numbers, programs)[0]

    return _transform("patch", f, edits, collection, run)


def _add_zeros(
    _: None, mark: Mark, arrays: _Arrays, row: _Arrays
) -> tuple[_Arrays, _Arrays]:
    pairs = zip(arrays, row, strict=True)
    return [x if zero.dtype == bool else x + zero for x, zero in pairs], ()


def grad(
    f: Callable[_P, ArrayLike], /, *keys: Hashable, collection: Hashable = None
) -> Callable[_P, dict[Hashable, PyTree]]:
    """Make a function that returns the gradients of `f` at its checkpoints.

    Args:
        f: A function that JAX can trace, and that returns a real scalar.
        *keys: The checkpoints to take the gradient at. With no keys, all are used.
        collection: The collection to look in, or `...` for all of them.

    Returns:
        A function that returns `{key: gradients}`, with the same shapes as in
            [`capture`][jarp_eqx.trace.capture]. As in `jax.grad`, the gradient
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
        def scalar(zeros: "ArraysByKey") -> ArrayLike:
            result, _ = traced.run(_add_zeros, zeros)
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
