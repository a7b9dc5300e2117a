"""`scan` and `map`, and their stacked outputs."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.extend.core
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import PyTreeDef, flatten, rows_of, stack_arrays
from jarp_eqx._core._metadata import fingerprint
from jarp_eqx._core._skeleton import split, split_leaves
from jarp_eqx._text import described
from jarp_eqx._transforms._errors import (
    call_with_callbacks,
    posing_as,
    positional_names,
)
from jarp_eqx._transforms._fallback import as_seen_by_jax
from jarp_eqx.lax._boundary import (
    Boundary,
    Expect,
    TracedLeaves,
    as_callback,
    dispatch,
    is_module,
    is_number,
    require,
    until_stable,
    untraced,
)

_Carry = TypeVar("_Carry")


def _module_numbers(tree: PyTree) -> Iterator[Hashable | None]:
    """For each leaf that is a Python number in a module: which, where and what."""

    def visit(node: PyTree, owner: type | None) -> Iterator[Hashable | None]:
        for keys, part in jax.tree.leaves_with_path(
            node, lambda x: x is not node and is_module(x)
        ):
            if is_module(part):
                yield from visit(part, type(part))
            elif owner is not None and is_number(part):
                yield owner, keys, fingerprint(part)
            else:
                yield None

    flatten(tree)  # refuses a cycle, which JAX would not survive
    return visit([tree], None)


def unchanged_numbers(before: PyTree, after: PyTree) -> set[Hashable]:
    return set(_module_numbers(before)) & set(_module_numbers(after))


def output_boundary(
    output: PyTree, unchanged: set[Hashable], promoted: Collection[int] = ()
) -> Boundary:
    """Numbers in an output's modules are stacked, unless they are inputs come back."""
    numbers = enumerate(_module_numbers(output))
    new = [i for i, number in numbers if number and number not in unchanged]
    return Boundary(output, {*new, *promoted})


def stack_outputs(outputs: Sequence[PyTree], unchanged: set[Hashable]) -> PyTree:
    def attempt(promoted: set[int]) -> PyTree:
        boundary = output_boundary(outputs[0], unchanged, promoted)
        rows = [boundary.cross(y, "steps", fixed_shapes=True) for y in outputs]
        return boundary.fill(jax.tree.map(lambda *xs: stack_arrays(xs), *rows))

    try:
        return until_stable(attempt)
    except (TypeError, ValueError) as error:  # a plain error: Python cannot help
        raise TypeError(f"The outputs cannot be stacked: {error}") from None


_Step = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
_Scan = tuple[_Step, dict[str, Any]]  # the function and the options
_Map = tuple[Callable[[PyTree], PyTree], int | None]  # the function and the batch size


def _unpair(result: object) -> tuple[list[PyTree], PyTreeDef]:
    """A step's carry and output, and the kind of pair, which `scan` also returns."""
    parts, pair = flatten(result, lambda node: node is not result)
    if not isinstance(result, tuple | list) or len(parts) != 2:
        raise TypeError(
            f"scan() f must return a pair (carry, output), got {described(result)}."
        )
    return parts, pair


def _scan(settings: _Scan, operands: tuple[PyTree, PyTree]) -> PyTree:
    (f, options), (init, xs) = settings, operands
    inputs = Boundary(xs)

    def attempt(promoted: set[int]) -> PyTree:
        carries, outputs = Boundary(init, promoted), []

        def step(
            carry: TracedLeaves, x: TracedLeaves
        ) -> tuple[TracedLeaves, TracedLeaves]:
            (new, y), pair = _unpair(f(carries.fill(carry), inputs.fill(x)))
            unchanged = unchanged_numbers((f, xs, init), (f, xs, new))
            outputs.append((output_boundary(y, unchanged), pair))
            new = carries.cross(new, "iterations", fixed_shapes=True)
            return new, outputs[-1][0].take(y)

        carry, ys = call_with_callbacks(
            lambda step: jax.lax.scan(
                step, carries.take(init), inputs.take(xs), **options
            ),
            [as_callback(f, step, 2)],
        )
        output, pair = outputs[-1]
        return pair.unflatten((carries.fill(carry), output.fill(ys)))

    return until_stable(attempt)


def _trace_and_run(
    step: Callable[[TracedLeaves], TracedLeaves], x: TracedLeaves
) -> TracedLeaves:
    """The same as `step(x)`; but under `vmap` alone, errors would name no function."""
    jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(x)
    leaves = jax.extend.core.jaxpr_as_fun(jaxpr)(*x.leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _map(settings: _Map, xs: PyTree) -> PyTree:
    f, batch_size = settings
    inputs, outputs = Boundary(xs), []

    def step(x: TracedLeaves) -> TracedLeaves:
        y = f(inputs.fill(x))
        outputs.append(output_boundary(y, unchanged_numbers((f, xs), (f, xs))))
        return outputs[-1].take(y)

    if batch_size is None:  # `jax.lax.map` is this scan, but its errors name a lambda
        names = ["carry", *positional_names(f, 1)]
        _, ys = call_with_callbacks(
            lambda step: jax.lax.scan(step, (), inputs.take(xs)),
            [posing_as(f, lambda carry, x: (carry, step(x)), names)],
        )
    else:
        ys = call_with_callbacks(
            lambda step: jax.lax.map(
                lambda x: _trace_and_run(step, x),
                inputs.take(xs),
                batch_size=batch_size,
            ),
            [as_callback(f, step, 1)],
        )
    return outputs[-1].fill(ys)


def _rows(array: Any) -> list[Any]:
    if isinstance(array, jax.Ref):  # not views, which a nested `jit` or loop refuses
        return [jax.new_ref(row) for row in rows_of(array[...])]
    if isinstance(array, jax.core.Tracer):
        return rows_of(array)
    with jax.core.eval_context():  # they stay concrete under an outer jit
        return rows_of(array)


def _zero_row(array: Any) -> Array | jax.Ref:
    if isinstance(array, jax.Ref):
        return jax.new_ref(_zero_row(array[...]))
    return jnp.zeros_like(array, shape=array.shape[1:])


def _no_outputs(f: _Step, carry: PyTree, xs: PyTree, zeros: PyTree) -> PyTree:
    """The outputs of no steps, in the form that one step on zeros gives."""
    with contextlib.suppress(Exception):  # zeros need not be a valid input
        new, y = as_seen_by_jax(f(as_seen_by_jax(carry), zeros))
        ys = stack_outputs([y], unchanged_numbers((f, xs, carry), (f, xs, new)))
        arrays, skeleton = split(ys)
        return skeleton.fill([array[:0] for array in arrays])
    return jnp.zeros(0)


def _scan_in_python(settings: _Scan, operands: tuple[PyTree, PyTree]) -> PyTree:
    (f, options), (init, xs) = settings, operands
    leaves, treedef = flatten(xs)
    is_ref = [isinstance(leaf, jax.Ref) for leaf in leaves]
    arrays, skeleton = split_leaves(leaves, treedef, is_ref)
    lengths: set[Any] = {int(array.shape[0]) for array in arrays}
    lengths |= {options.get("length")} - {None}
    if len(lengths) != 1:
        raise ValueError(
            f"scan() needs one length from `xs` and `length`, got {sorted(lengths)}."
        )
    ys: list[Any] = [None] * lengths.pop()
    if not ys:
        zeros = skeleton.fill([_zero_row(array) for array in arrays])
        return init, _no_outputs(f, init, xs, zeros)
    columns = [_rows(array) for array in arrays]
    carry, pair = as_seen_by_jax(init), None
    for i in range(len(ys))[:: -1 if options.get("reverse") else 1]:
        x = skeleton.fill([column[i] for column in columns])
        (carry, ys[i]), pair = _unpair(as_seen_by_jax(f(carry, x)))
    for array, column in zip(arrays, columns, strict=True):
        if isinstance(array, jax.Ref):
            array[...] = stack_arrays([row[...] for row in column])
    stacked = stack_outputs(ys, unchanged_numbers((f, xs, init), (f, xs, carry)))
    return jax.tree.unflatten(pair, (carry, stacked))


def _map_in_python(settings: _Map, xs: PyTree) -> PyTree:
    step = eqx.Partial(lambda f, carry, x: (carry, f(x)), settings[0])
    return _scan_in_python((step, {}), ((), xs))[1]


def scan(
    f: Callable[[_Carry, PyTree], tuple[_Carry, PyTree]],
    init: _Carry,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
) -> tuple[_Carry, PyTree]:
    """Carry state along the leading axis of `xs`, as `jax.lax.scan` does.

    Metadata in `xs` is the same at each step, and metadata in the outputs comes
    back once, not stacked.

    Examples:
        >>> def add(total, x):
        ...     return total + x, (total, "before")
        >>> jarp.lax.scan(add, jnp.int32(0), jnp.arange(1, 4))
        (Array(6, dtype=int32), (Array([0, 1, 3], dtype=int32), 'before'))
    """
    require("scan() f", f, Expect.FUNCTION)
    if length is not None:
        require("scan() length", length, Expect.REAL)
    options = {
        "length": None if length is None else int(length),
        "reverse": bool(reverse),
        "unroll": untraced(unroll),
        "_split_transpose": _split_transpose,
    }
    return dispatch(scan, _scan, _scan_in_python, (f, options), (init, xs))


def map(
    f: Callable[[PyTree], PyTree], xs: PyTree, *, batch_size: int | None = None
) -> PyTree:
    """Apply `f` along the leading axis of `xs` and stack, as `jax.lax.map` does.

    Examples:
        >>> jarp.lax.map(lambda row: len(row[1]) * row[0], (jnp.arange(3), "ab"))
        Array([0, 2, 4], dtype=int32)
    """
    require("map() f", f, Expect.FUNCTION)
    settings = f, untraced(batch_size)
    return dispatch(map, _map, _map_in_python, settings, xs, jax_traces_anew=True)
