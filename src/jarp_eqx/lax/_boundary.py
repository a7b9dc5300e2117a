"""What every `jarp.lax` call goes through.

Its arguments are checked. A `Boundary` says which leaves `jax.lax` gets to trace, and
gets the rest past it. `dispatch` picks the path: staged, compiled, or Python.
"""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Integer, PyTree, Real, TypeCheckError

from jarp_eqx._core._arrays import NUMBERS, abstract, flatten, is_shaped
from jarp_eqx._core._diff import (
    Difference,
    differences,
    differs_in_form,
    first_difference,
    match,
)
from jarp_eqx._core._paths import leaf_paths
from jarp_eqx._core._skeleton import TRACED_TYPES, split_leaves
from jarp_eqx._internals import is_staging, is_tracing, jit_is_disabled
from jarp_eqx._text import described
from jarp_eqx._transforms._errors import named, posing_as, positional_names
from jarp_eqx._transforms._fallback import (
    MetadataChanged,
    as_seen_by_jax,
    cause_of,
    with_fallback,
)
from jarp_eqx._transforms._program import bound_methods, find_program, run_call
from jarp_eqx._typecheck import Check, checks_are_on, compile_hint

_T = TypeVar("_T")
_Settings = TypeVar("_Settings")
_Operands = TypeVar("_Operands")


_AnyArray: Any = Array | np.ndarray
_BOOL: Any = Bool[_AnyArray, ""]


class Expect(enum.Enum):
    """What an argument may be: in words for the error, and as a type for the check."""

    FUNCTION = "a function", Callable
    BOOL = "a boolean scalar", _BOOL
    REAL = "a boolean or real scalar", _BOOL | Real[_AnyArray, ""]
    INTEGER = "an integer scalar", Integer[_AnyArray, ""]
    MASK = "a boolean scalar or array", Bool[_AnyArray, "..."]
    MASKS = "a list of conditions or a boolean array", Bool[_AnyArray, "_ ..."]

    @functools.cached_property
    def check(self) -> Check:
        return compile_hint(self.value[1])


def refuse(subject: str, value: object, expected: str) -> TypeCheckError:
    return TypeCheckError(f"{subject}: expected {expected}, got {described(value)}.")


def require(subject: str, value: object, expect: Expect) -> None:
    if checks_are_on() and expect.check(_with_dtype(value)):
        raise refuse(subject, value, expect.value[0])


def _with_dtype(value: Any) -> object:
    """As an array, `True` no longer passes for an integer; a symbolic length does."""
    if isinstance(value, (*NUMBERS, np.generic)):
        return np.asarray(value)
    return np.zeros((), int) if jax.export.is_symbolic_dim(value) else value


def untraced(option: Any) -> Any:
    """Keep an option that came as a NumPy or JAX scalar from being traced."""
    return option.item() if eqx.is_array(option) else option


def is_number(leaf: Any) -> bool:
    """Whether this is a Python number, or the symbolic length that stands for one."""
    return isinstance(leaf, NUMBERS) or jax.export.is_symbolic_dim(leaf)


def _is_traceable(leaf: object) -> bool:
    return isinstance(leaf, TRACED_TYPES) or is_number(leaf)


def is_module(node: object) -> bool:
    return eqx.Module in type(node).__mro__  # far quicker than `isinstance` on an ABC


def traced_mask(tree: PyTree) -> list[bool]:
    """Mark the leaves that are arrays, or Python numbers outside any module."""
    mask = []
    for part in flatten(tree, is_module)[0]:
        if is_module(part):
            mask += [isinstance(leaf, TRACED_TYPES) for leaf in flatten(part)[0]]
        else:
            mask.append(_is_traceable(part))
    return mask


class _Promote(Exception):
    """These Python numbers inside a module change, so they have to be traced."""

    def __init__(self, positions: Collection[int]) -> None:
        self.positions = positions


def until_stable(attempt: Callable[[set[int]], _T]) -> _T:
    """Repeat an attempt at tracing until it has found every number that changes."""
    promoted: set[int] = set()
    while True:
        try:
            return attempt(promoted)
        except _Promote as found:
            promoted.update(found.positions)


def as_callback(
    fn: Callable[..., object], run: Callable[..., _T], num_arguments: int
) -> Callable[..., _T]:
    """Make JAX's errors about `run` name the user's `fn` and its arguments."""
    return posing_as(fn, run, positional_names(fn, num_arguments))


@dataclasses.dataclass
class TracedLeaves:
    """The traced leaves of a tree, which JAX gets in its place.

    No node of the user's is rebuilt without its metadata, yet errors show their paths.
    """

    leaves: Sequence[Array]
    paths: tuple[str, ...]


jax.tree_util.register_pytree_with_keys(
    TracedLeaves,
    lambda node: (zip(node.paths, node.leaves, strict=True), node.paths),
    lambda paths, leaves: TracedLeaves(list(leaves), paths),
    lambda node: (node.leaves, node.paths),
)


class Boundary:
    """The form of the trees that cross one `jax.lax` boundary, made from the first."""

    def __init__(self, tree: PyTree, promoted: Collection[int] = ()) -> None:
        leaves, treedef = flatten(tree)
        self._mask = [flag or i in promoted for i, flag in enumerate(traced_mask(tree))]
        traced, skeleton = split_leaves(leaves, treedef, self._mask)
        self._skeleton = skeleton.snapshot()
        self._types = list(map(jax.typeof, traced))
        paths = compress(leaf_paths(tree), self._mask)
        self._paths = tuple(path and f".{path}" for path in paths)

    def take(self, tree: PyTree) -> TracedLeaves:
        """The traced leaves of the tree that this boundary was made from."""
        return TracedLeaves(list(compress(flatten(tree)[0], self._mask)), self._paths)

    def fill(self, traced: TracedLeaves) -> PyTree:
        return self._skeleton.fill(traced.leaves)

    def cross(
        self, tree: PyTree, between: str, *, fixed_shapes: bool = False
    ) -> TracedLeaves:
        """Take the traced leaves of another tree, whose metadata must be the same."""
        if found := match(self._skeleton, tree, _is_traceable):
            leaves, changed = found
            if not changed:
                return TracedLeaves(list(compress(leaves, self._mask)), self._paths)
            known = self._skeleton.leaves(self._types)
            if all(is_number(known[i]) and _is_traceable(leaves[i]) for i in changed):
                raise _Promote(changed)
        raise self._mismatch(tree, between, fixed_shapes)

    def _mismatch(self, tree: PyTree, between: str, fixed_shapes: bool) -> TypeError:
        def explain(ours: PyTree, theirs: PyTree) -> TypeError:
            found = list(differences(ours, theirs))
            for difference in found:
                if _moves_arrays(difference) or (
                    fixed_shapes and difference.kind == "shape"
                ):
                    return TypeError(
                        f"The arrays must keep their structure and shapes between "
                        f"{between}, but at {difference}."
                    )
            changes = list(filter(differs_in_form, found))
            # A number that changes may be one that could have been traced.
            changes.sort(key=lambda d: is_number(d.left))
            detail = changes[0] if changes else first_difference(ours, theirs)
            return MetadataChanged(f"metadata differs between {between} ({detail})")

        other = Boundary(tree)
        return self._inspect(lambda a: other._inspect(lambda b: explain(a, b)))

    def _inspect(self, explain: Callable[[PyTree], _T]) -> _T:
        return self._skeleton.inspect(list(map(abstract, self._types)), explain)


def _moves_arrays(difference: Difference) -> bool:
    leaves = flatten((difference.left, difference.right))[0]
    return difference.kind == "structure" and any(map(is_shaped, leaves))


def _trace_callbacks(
    in_jax: Callable[[_Settings, PyTree], PyTree], settings: _Settings, operands: PyTree
) -> PyTree:
    """Leave the numbers in modules static, unless the callbacks then fail.

    Code written for `jax.lax`, which traces them all, may say `~state.done`.
    """
    try:
        return in_jax(settings, operands)
    except Exception as error:
        leaves, treedef = flatten(operands)
        pairs = zip(leaves, traced_mask(operands), strict=True)
        if cause_of(error) or all(traced or not is_number(x) for x, traced in pairs):
            raise
        with contextlib.suppress(Exception):  # the first error is the one to show
            arrays = [jnp.asarray(x) if is_number(x) else x for x in leaves]
            return in_jax(settings, treedef.unflatten(arrays))
        raise


def dispatch(
    wrapper: Callable[..., Any],
    in_jax: Callable[[_Settings, _Operands], PyTree],
    in_python: Callable[[_Settings, _Operands], PyTree],
    settings: _Settings,
    operands: _Operands,
    *,
    jax_traces_anew: bool = False,
) -> PyTree:
    """Run `in_jax(settings, operands)`, or failing that `in_python` on the same.

    `settings` holds the callbacks and options; its Python numbers stay static. Outside
    jit a cached program runs, except where `jax.lax` would trace the callbacks anew:
    we are never staler than JAX.
    """

    def python() -> PyTree:
        return in_python(*as_seen_by_jax((settings, operands)))

    if jit_is_disabled() and not is_tracing():
        return python()
    leaves, treedef = flatten((_trace_callbacks, (in_jax, settings, operands), {}))
    traced = traced_mask(operands)
    in_settings = leaves[: len(leaves) - len(traced)]
    arrays, skeleton = split_leaves(
        leaves, treedef, [False] * len(in_settings) + traced
    )
    program = find_program(
        skeleton,
        dispatch,
        lambda: jax.jit(named(lambda *xs: run_call(*xs), wrapper.__name__)),
        only_for=bound_methods(in_settings),
    )

    def compiled() -> PyTree:
        # While staging, JAX must see constants as they are, to give its own equations.
        if jax_traces_anew or is_staging():
            return _trace_callbacks(in_jax, settings, operands)
        return program.run(arrays, skeleton.metadata, skeleton.roles.has_numpy)

    return with_fallback(wrapper, program, arrays, compiled, python)
