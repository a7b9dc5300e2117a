"""What holds for each leaf: the options `bounds=` and the like, or else its fields."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from jarp_eqx._constraints._bounds import Bounds
from jarp_eqx._partition._arrays import (
    is_integer,
    is_python_number,
    is_sparse,
    kind_rank,
)
from jarp_eqx._paths._parts import Part, marked_fields, shown
from jarp_eqx._paths._rules import Rule, covered, read_values, resolve, winners
from jarp_eqx._paths._selection import is_inexact_array

_EXAMPLES = {
    "bounds": '{"**.rate": (0, None)}',
    "scale": '{"**.centre": 5e-7}',
    "transform": '{"shares": biject_to(simplex)}',
}


class Option:
    """An option that gives values by rule, resolved against one tree.

    No rule is dropped in silence. A rule may pass over an array that is fixed or is not
    selected, so that one dict serves many fits. It may not miss its mark because that
    is a Python number or an integer.

    Args:
        all_parts: The parts of the tree.
        given: What the user wrote.
        caller: The name of the public function.
        name: The name of the option.
        decided: The indices of the leaves that were selected, or excluded.
    """

    def __init__(
        self,
        all_parts: Sequence[Part],
        given: object,
        caller: str,
        name: str,
        decided: Container[int],
    ) -> None:
        self._parts, self._subject = all_parts, f"{caller}({name}=)"
        self.rules = read_values(given, self._subject, _EXAMPLES[name])
        self._matches = resolve(self.rules, all_parts, self._subject)
        self.rule_at = winners(all_parts, self._matches)
        self._parsed: dict[Rule, Bounds] = {}
        self._refuse_named_numbers(decided)
        self.require_effect(
            lambda i: i in decided or _could_be_fitted(all_parts[i]),
            f"reaches no floating array. {_MAKE_AN_ARRAY}",
        )

    def _refuse_named_numbers(self, decided: Container[int]) -> None:
        for rule, matches in self._matches.items():
            is_a_name = rule.is_exact and isinstance(rule.steps[-1], str)
            for index, *_ in matches if is_a_name and rule.value is not None else ():
                part = self._parts[index]
                if index in decided or part.is_fixed or self.rule_at[index] is not rule:
                    continue
                if is_python_number(part.value):
                    kind = f"a Python {type(part.value).__name__}"
                elif part.is_array and kind_rank(part.value.dtype) < 2:
                    kind = f"an array of {part.value.dtype}"
                else:
                    continue
                raise ValueError(
                    f"{self._subject}: {rule} names {shown(part.path)}, but that is "
                    f"{kind}, which is not fitted. {_MAKE_AN_ARRAY}"
                )

    def require_effect(self, has_effect: Callable[[int], bool], fault: str) -> None:
        """Refuse a rule that has no effect on any of the parts that it covers."""
        for rule, matches in self._matches.items():
            indices = covered(self._parts, matches)
            if rule.value is not None and not any(map(has_effect, indices)):
                raise ValueError(f"{self._subject}: {rule} {fault}")

    def value_at(self, index: int, default: object = None) -> Any:
        return self.rule_at[index].value if index in self.rule_at else default

    def bounds_at(
        self, index: int, dtype: np.dtype, *, may_trace: bool = False
    ) -> Bounds | None:
        """The fitted bounds of a leaf, from this option or else from its fields."""
        leaf = self._parts[index]
        subject, rule = shown(leaf.path), self.rule_at.get(index)
        if is_integer(dtype) and is_sparse(self._parts[leaf.parent].value):
            return None  # the bounds are for the matrix's values, not its indices
        if rule is None:
            stated = [field.bounds for _, field in marked_fields(self._parts, leaf)]
        else:
            if rule.value is not None and rule not in self._parsed:
                self._parsed[rule] = Bounds.parse(rule.value, subject, may_trace)
            stated = [self._parsed.get(rule)]
        result = None
        for bounds in stated:
            if bounds is not None and not bounds.is_open:
                fitted = bounds.fitted(np.shape(leaf.value), dtype, subject)
                result = result.intersection(fitted, subject) if result else fitted
        return None if result is None or result.is_open else result


_MAKE_AN_ARRAY = (
    "To make it a parameter, write jnp.array(1.0) in place of 1.0 or 1, or mark its "
    "field with array() and pass a float."
)


def _could_be_fitted(part: Part) -> bool:
    return part.is_fixed or (part.is_leaf and is_inexact_array(part.value))
