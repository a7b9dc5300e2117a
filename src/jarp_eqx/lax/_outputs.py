"""The stacked outputs of `scan` and `map`."""

from collections.abc import Collection, Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jarp_eqx.lax._boundary import Boundary, is_module, until_stable
from jarp_eqx.tree._data import NUMBERS
from jarp_eqx.tree._metadata import fingerprint


def _module_numbers(tree: PyTree) -> Iterator[Hashable | None]:
    """For each leaf that is a Python number in a module: which, where and what."""

    def visit(node: PyTree, owner: type | None) -> Iterator[Hashable | None]:
        for keys, part in jax.tree.leaves_with_path(
            node, lambda x: x is not node and is_module(x)
        ):
            if is_module(part):
                yield from visit(part, type(part))
            elif owner is not None and isinstance(part, NUMBERS):
                yield owner, keys, fingerprint(part)
            else:
                yield None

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


def stack(outputs: Sequence[PyTree], unchanged: set[Hashable]) -> PyTree:
    def attempt(promoted: set[int]) -> PyTree:
        boundary = output_boundary(outputs[0], unchanged, promoted)
        rows = [boundary.cross(y, "steps", fixed_shapes=True) for y in outputs]
        return boundary.fill(jax.tree.map(lambda *column: jnp.stack(column), *rows))

    try:
        return until_stable(attempt)
    except (TypeError, ValueError) as error:  # a plain error: Python cannot help
        raise TypeError(f"The outputs cannot be stacked: {error}") from None
