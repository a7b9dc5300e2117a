"""`find`, `mask` and `label`: the parts of a tree that rules choose."""

from collections.abc import Iterable
from typing import Any, TypeVar

from jaxtyping import PyTree

from jarp_eqx._partition._arrays import flatten
from jarp_eqx._partition._optree import flatten_in_order
from jarp_eqx._paths._parts import Part, parts, same_path, shown
from jarp_eqx._paths._rules import (
    IN_OPTIMIZER,
    ByRule,
    RuleLike,
    covered,
    opener,
    read_rules,
    read_values,
    resolve,
    stands_for_array,
    winners,
)
from jarp_eqx._paths._selection import Selection, is_inexact_array, select_leaves

_T = TypeVar("_T")


def find(tree: PyTree, rules: RuleLike | Iterable[RuleLike], /) -> dict[str, Any]:
    """Give `{path: value}` for each part that a rule names, in the order of the tree.

    A part may be a node, a leaf, or anything in a `static()` or `auto()` field.

    Args:
        tree: Any PyTree.
        rules: A pattern such as `"blocks.*.attn"`, a class, a predicate on arrays, or
            a list of those. In `{rule: bool}`, a later `False` takes parts out again.

    Raises:
        ValueError: If a rule matches nothing, or two matches have one path.

    Examples:
        >>> mlp = eqx.nn.MLP(2, 1, 8, depth=1, key=jax.random.key(0))
        >>> list(jarp.tree.find(mlp, eqx.nn.Linear))
        ['layers.0', 'layers.1']
        >>> jarp.tree.find(mlp, "layers.*.out_features")
        {'layers.0.out_features': 8, 'layers.1.out_features': 1}
    """
    wanted = read_rules(rules, "find")
    all_parts = parts(tree, opens=opener(wanted))
    named: set[int] = set()
    for rule, matches in resolve(wanted, all_parts, "find").items():
        if not isinstance(rule.value, bool):
            raise TypeError(f"find takes only True or False as the value for {rule}.")
        if not rule.value:
            named.difference_update(covered(all_parts, matches))
            continue
        # `**` matches the root too, but only a class can mean the whole tree.
        skips_root = all_parts[0].is_node and not rule.is_exact
        named.update(m.position for m in matches if m.position or not skips_root)
    values = {}
    for index in sorted(named):
        part = all_parts[index]
        if part.path in values:
            raise same_path(part.path)
        values[part.path] = _as_users_read_it(part, all_parts[part.parent])
    return values


def _as_users_read_it(part: Part, parent: Part) -> object:
    """A part's value. The walk sees a private snapshot of a marked field's metadata."""
    if part.declared and part.in_metadata:
        return getattr(parent.value, str(part.name))
    return part.value


def mask(tree: _T, /, select: Selection = "**", *, exclude: Selection = ()) -> _T:
    """Give the same tree with `True` at the arrays to train, and `False` elsewhere.

    It is for weight decay, as in `optax.adamw(..., mask=)`, and for `equinox.filter`
    and `equinox.partition`. It does not freeze: `optax.masked` passes the gradients of
    the other arrays on as their updates. To keep fixed fields fixed, use
    [`optimizer`][jarp_eqx.optimizer].

    Args:
        tree: Any PyTree, such as a model or its `params`.
        select: Patterns, classes or predicates. They choose the floating and complex
            arrays that they cover. A fixed field is chosen only by its exact name,
            or inside an `optimizer` that trains it.
        exclude: What to leave `False` nevertheless.

    Raises:
        ValueError: If a rule matches nothing, or `select` reaches no array to train.

    Examples:
        >>> mlp = eqx.nn.MLP(2, 1, 8, depth=1, key=jax.random.key(0))
        >>> first = jarp.tree.mask(mlp, eqx.nn.Linear, exclude="**.bias").layers[0]
        >>> first.weight, first.bias
        (True, False)
    """
    all_parts = parts(tree)
    if IN_OPTIMIZER.get() is not None:  # there a fixed field is `None`, or is trained
        all_parts = [part._replace(is_fixed_field=False) for part in all_parts]
    choices, _ = select_leaves(all_parts, select, exclude, "mask", is_inexact_array)
    for index, choice in choices.items():
        if choice is not True:
            raise ValueError(
                f"mask has one bool for the whole of {shown(all_parts[index].path)}, "
                "so it cannot choose some of its entries. Pass those to select= or "
                "exclude= of jarp.parameters or jarp.optimizer."
            )
    flags = [index in choices for index, part in enumerate(all_parts) if part.is_leaf]
    return flatten(tree)[1].unflatten(flags)


def label(tree: _T, labels: ByRule, /) -> _T:
    """Give the same tree with a value of your choice at each array, fixed ones too.

    It serves `optax.partition`, and shardings. Metadata stays as it is, and no
    converter or check runs.

    Args:
        tree: Any PyTree, such as a model, its `params`, or an optimiser's state.
        labels: Values by pattern, class or predicate. The later rule wins, and an
            array that none covers gets `None`.

    Raises:
        ValueError: If a rule reaches no array.

    Examples:
        >>> params = {"body.w": jnp.ones(2), "head.w": jnp.ones(2)}
        >>> jarp.tree.label(params, {"**": "slow", "head": "fast"})
        {'body.w': 'slow', 'head.w': 'fast'}
    """
    rules = read_values(labels, "label", '{"**": "slow", "head": "fast"}')
    all_parts = parts(tree)
    by_rule = resolve(rules, all_parts, "label")
    for rule, matches in by_rule.items():
        below = (all_parts[index] for index in covered(all_parts, matches))
        if matches and not (rule.is_everything or any(map(stands_for_array, below))):
            raise ValueError(
                f"label: {rule} reaches no array. Only arrays get labels, and a Python "
                "number is metadata until it is made an array."
            )
    rule_at = winners(all_parts, by_rule)
    leaves = []
    for index, part in enumerate(all_parts):
        if part.is_array:
            leaves.append(rule_at[index].value if index in rule_at else None)
        elif part.is_leaf:
            leaves.append(part.value)
    _, ordered_treedef = flatten_in_order(tree)
    return ordered_treedef.unflatten(leaves)
