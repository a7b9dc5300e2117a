"""The stacked outputs of `scan` and `map`."""

from collections.abc import Collection, Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx.lax._boundary import Boundary, is_module, is_number, until_stable
from jarp_eqx.tree._data import flatten
from jarp_eqx.tree._metadata import fingerprint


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


def _stack_column(*column: Array) -> Array | np.ndarray:
    if getattr(column[0], "dtype", None) == jax.dtypes.float0:  # `jnp` refuses these
        return np.zeros((len(column), *column[0].shape), jax.dtypes.float0)
    return jnp.stack(column)


def stack_outputs(outputs: Sequence[PyTree], unchanged: set[Hashable]) -> PyTree:
    def attempt(promoted: set[int]) -> PyTree:
        boundary = output_boundary(outputs[0], unchanged, promoted)
        rows = [boundary.cross(y, "steps", fixed_shapes=True) for y in outputs]
        return boundary.fill(jax.tree.map(_stack_column, *rows))

    try:
        return until_stable(attempt)
    except (TypeError, ValueError) as error:  # a plain error: Python cannot help
        raise TypeError(f"The outputs cannot be stacked: {error}") from None
