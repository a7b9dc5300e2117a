"""`find`, `mask` and `label`: the parts of a tree that patterns name."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from jaxtyping import PyTree

from jarp_eqx._core._arrays import PyTreeDef, flatten, is_shaped
from jarp_eqx._core._dict_order import flatten_in_order
from jarp_eqx._core._paths import (
    Patterns,
    fixed_fields,
    leaf_parts,
    parts,
    same_path,
)
from jarp_eqx._core._selection import is_inexact_leaf

_T = TypeVar("_T")


def find(tree: PyTree, patterns: str | Iterable[str], /) -> dict[str, Any]:
    """Give `{path: value}` for each part that a pattern names, in tree order.

    A path is dotted, as in `blocks.0.attn.weight`. In a pattern, `*` matches within
    one segment, and `**` any number of segments. A part may be a node, a leaf, or
    anything in a `static()` or `auto()` field.

    Raises:
        ValueError: If a pattern matches nothing, or two matches have one path.

    Examples:
        >>> mlp = eqx.nn.MLP(2, 1, 8, depth=1, key=jax.random.key(0))
        >>> list(jarp.tree.find(mlp, "**.bias"))
        ['layers.0.bias', 'layers.1.bias']
        >>> jarp.tree.find(mlp, "layers.*.out_features")
        {'layers.0.out_features': 8, 'layers.1.out_features': 1}
    """
    wanted, matches = Patterns(patterns, "find"), {}
    found = parts(tree, opens=wanted.may_name_inside)
    for part in found[1:] if found[0].is_node else found:
        if wanted.naming_part(found, part):
            if part.path in matches:
                raise same_path(part.path)
            is_boxed = part.declared and part.in_metadata  # hand out no snapshot
            owner = found[part.parent].value
            matches[part.path] = (
                getattr(owner, str(part.name)) if is_boxed else part.value
            )
    wanted.check(found)
    return matches


def mask(
    tree: _T,
    patterns: str | Iterable[str] = "**",
    /,
    *,
    exclude: str | Iterable[str] = (),
) -> _T:
    """Give the same tree with `True` at the arrays to train, and `False` elsewhere.

    It is ready for `equinox.partition`, `equinox.filter` and optax's `mask=`.

    Args:
        tree: Any PyTree.
        patterns: Where to look, as in [`find`][jarp_eqx.tree.find]. Each covers the
            floating and complex arrays at or below the parts that it names. It reaches
            into a `trainable=False` field only if it has that field's exact name.
        exclude: Patterns for what to leave `False` nevertheless.

    Raises:
        ValueError: If a pattern matches nothing.

    Examples:
        >>> mlp = eqx.nn.MLP(2, 1, 8, depth=1, key=jax.random.key(0))
        >>> first = jarp.tree.mask(mlp, "layers", exclude="**.bias").layers[0]
        >>> first.weight, first.bias
        (True, False)
    """
    found = parts(tree)
    wanted = Patterns(patterns, "mask").check(found)
    unwanted = Patterns(exclude, "mask(exclude=)").check(found)

    flags, used = [], set()
    for leaf in leaf_parts(found):
        reaching = []
        if is_shaped(leaf.value) and is_inexact_leaf(leaf.value):
            reaching = wanted.reaching(leaf.path, fixed_fields(found, leaf))
        used.update(reaching)
        flags.append(bool(reaching) and unwanted.winner(leaf.path) is None)
    wanted.warn_of_idle(used, "floating array to train")
    return flatten(tree)[1].unflatten(flags)


def label(tree: _T, labels: Mapping[str, object], /) -> _T:
    """Give the same tree with a value of your choice at each array, fixed ones too.

    It serves `optax.partition`, and `PartitionSpec`s. Metadata stays as it is, and no
    converter or check runs.

    Args:
        tree: Any PyTree, such as a model, its `params`, or an optimiser's state.
        labels: Values by pattern, as in [`find`][jarp_eqx.tree.find]. The later
            pattern wins, and an array that none covers gets `None`.

    Raises:
        ValueError: If a pattern matches nothing.

    Examples:
        >>> params = {"body.w": jnp.ones(2), "head.w": jnp.ones(2)}
        >>> jarp.tree.label(params, {"**": "slow", "head": "fast"})
        {'body.w': 'slow', 'head.w': 'fast'}
    """
    found = parts(tree)
    patterns = Patterns.of(labels, "label", '{"**": "slow", "head": "fast"}')
    patterns.check(found)
    arrays = (leaf for leaf in leaf_parts(found) if is_shaped(leaf.value))
    patterns.warn_of_idle(
        {i for x in arrays for i in patterns.reaching(x.path)}, "array"
    )
    spec: PyTreeDef = flatten_in_order(tree)[1]
    return spec.unflatten(
        patterns.value_at(leaf.path) if is_shaped(leaf.value) else leaf.value
        for leaf in leaf_parts(found)
    )
