"""The fallback: the same callbacks on concrete values, in plain Python."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._partition._arrays import (
    flatten,
    is_python_number,
    rows_of,
    stack_arrays,
)
from jarp_eqx._partition._skeleton import split
from jarp_eqx._paths._diff import first_difference, match
from jarp_eqx._transforms._fallback import as_jax_leaf, as_seen_by_jax
from jarp_eqx.lax._compiled import unpair
from jarp_eqx.lax._operands import (
    Operands,
    is_number,
    is_traceable,
    module_numbers,
)


class PythonCall:
    """Gives callbacks arrays wherever a trace would give them tracers.

    Python's own numbers would not do: `~(i == 1)` is never false for them. With
    `uses_numpy`, a number becomes a NumPy scalar in place of a JAX array. A number in a
    module is metadata, and stays as it is.

    Attributes:
        start: The operands, ready for the first callback.
    """

    def __init__(self, operands: Operands, uses_numpy: bool) -> None:
        self._operands, self._uses_numpy = operands, uses_numpy
        count = len(operands.trees) - operands.has_xs
        carried, xs = operands.trees[:count], operands.trees[count:]
        self.start = *self.convert(carried), *as_seen_by_jax(xs)

    def convert(self, tree: PyTree) -> PyTree:
        """Copy a tree, with arrays for its numbers outside modules."""
        leaves, treedef = flatten(tree)
        in_modules = module_numbers(leaves, treedef)
        return treedef.unflatten(
            leaf if position in in_modules else self._convert_leaf(leaf)
            for position, leaf in enumerate(leaves)
        )

    def _convert_leaf(self, leaf: Any) -> object:
        if is_python_number(leaf) and is_number(leaf):
            if not self._uses_numpy:
                return jnp.asarray(leaf)
            leaf = jax.typeof(leaf).dtype.type(leaf)
        is_kept = self._uses_numpy and isinstance(leaf, np.generic)
        return leaf if is_kept else as_jax_leaf(leaf)

    def scan(
        self,
        f: Callable[[PyTree, PyTree], object],
        carry: PyTree,
        xs: PyTree,
        length: int | None = None,
        reverse: bool = False,
    ) -> PyTree:
        arrays, skeleton = split(xs, [isinstance(x, jax.Ref) for x in flatten(xs)[0]])
        lengths = {int(array.shape[0]) for array in arrays}
        lengths |= set() if length is None else {int(length)}
        if len(lengths) != 1:
            raise ValueError(
                "scan() needs one length from `xs` and `length`, "
                f"got {sorted(lengths)}."
            )
        outputs: list[PyTree] = [None] * lengths.pop()
        if not outputs:
            zeros = skeleton.fill([_zero_row(array) for array in arrays])
            return carry, self._no_outputs(lambda: f(self.convert(carry), zeros))
        columns, result = [_rows(array) for array in arrays], None
        for i in range(len(outputs))[:: -1 if reverse else 1]:
            result = f(carry, skeleton.fill([column[i] for column in columns]))
            carry, output = unpair(result)
            carry, outputs[i] = self.convert(carry), as_seen_by_jax(output)
        for array, column in zip(arrays, columns, strict=True):
            if isinstance(array, jax.Ref):
                array[...] = stack_arrays([row[...] for row in column])
        pair = flatten(result, lambda node: node is not result)[1]
        return pair.unflatten((carry, self._stack(outputs)))

    def _no_outputs(self, step_on_zeros: Callable[[], object]) -> PyTree:
        """The outputs of no steps, in the form that one step gives."""
        with contextlib.suppress(Exception):  # zeros need not be a valid input
            arrays, skeleton = split(self._stack([unpair(step_on_zeros())[1]]))
            return skeleton.fill([array[:0] for array in arrays])
        return jnp.zeros(0)

    def _stack(self, outputs: Sequence[PyTree]) -> PyTree:
        is_traced = self._operands.traced_in_output(outputs[0])
        skeleton, rows = split(outputs[0], is_traced)[1], []
        try:
            for output in outputs:
                matched = match(skeleton, output, is_traceable)
                if not matched or matched[1]:
                    raise ValueError(f"at {first_difference(outputs[0], output)}.")
                rows.append(split(output, is_traced)[0])
            return skeleton.fill(list(map(stack_arrays, zip(*rows, strict=True))))
        except (TypeError, ValueError) as error:
            raise TypeError(f"The outputs cannot be stacked: {error}") from None


def _rows(array: Any) -> list[Any]:
    if isinstance(array, jax.Ref):  # not views, which a nested `jit` or loop refuses
        return [jax.new_ref(row) for row in rows_of(array[...])]
    if isinstance(array, jax.core.Tracer):
        return rows_of(array)
    with jax.core.eval_context():  # the rows stay concrete under an outer jit
        return rows_of(array)


def _zero_row(array: Any) -> Array | jax.Ref:
    if isinstance(array, jax.Ref):
        return jax.new_ref(_zero_row(array[...]))
    return jnp.zeros_like(array, shape=array.shape[1:])
