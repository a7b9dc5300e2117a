"""`filter_grad` and `filter_value_and_grad`: Equinox's, less the fixed fields."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import equinox as eqx
from jaxtyping import PyTree

from jarp_eqx._partition._arrays import flatten
from jarp_eqx._paths._parts import constrains_a_field, leaf_parts, parts

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _fixed_leaves(tree: PyTree) -> PyTree | None:
    """A tree of bools that marks what lies in a fixed field, if a class has one."""
    types = set()
    _, treedef = flatten(tree, lambda node: bool(types.add(type(node))))
    if not any(map(constrains_a_field, types)):
        return None
    return treedef.unflatten(leaf.is_fixed for leaf in leaf_parts(parts(tree)))


class FilterGrad(eqx.Module):
    """A PyTree, as Equinox's wrapper is, so that the function may be a model."""

    plain: Any  # Equinox's transform of the function
    options: dict[str, Any]
    transform: Callable[..., Callable[..., Any]] = eqx.field(static=True)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.plain.__wrapped__

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if not args or (is_fixed := _fixed_leaves(args[0])) is None:
            return self.plain(*args, **kwargs)
        fixed, free = eqx.partition(args[0], is_fixed)

        def of_free(free: PyTree) -> PyTree:
            return self.__wrapped__(eqx.combine(free, fixed), *args[1:], **kwargs)

        return self.transform(of_free, **self.options)(free)

    def __get__(
        self, instance: object, owner: type | None = None
    ) -> Callable[..., Any]:
        return self if instance is None else eqx.Partial(self, instance)


def _wrap_grad(
    transform: Callable[..., Any], fun: Callable[..., Any] | None, **options: object
) -> Any:
    if fun is None:
        return functools.partial(_wrap_grad, transform, **options)
    wrapper = FilterGrad(transform(fun, **options), options, transform)
    return eqx.module_update_wrapper(wrapper)


@overload
def filter_grad(
    fun: Callable[_P, object], *, has_aux: bool = False, **grad_options: Any
) -> Callable[_P, PyTree]: ...
@overload
def filter_grad(
    *, has_aux: bool = False, **grad_options: Any
) -> Callable[[Callable[_P, object]], Callable[_P, PyTree]]: ...
def filter_grad(
    fun: Callable[..., Any] | None = None, *, has_aux: bool = False, **grad_options: Any
) -> Any:
    """Differentiate with respect to the trainable arrays in the first argument.

    This is `equinox.filter_grad`, with `None` also for each `trainable=False` field.

    Examples:
        >>> class Line(jarp.Module):
        ...     slope: Array = jarp.array()
        ...     x: Array = jarp.array(trainable=False)
        >>> grads = jarp.filter_grad(lambda line: line.slope * line.x)(Line(1.0, 3.0))
        >>> grads.slope, grads.x
        (Array(3., dtype=float32), None)
    """
    return _wrap_grad(eqx.filter_grad, fun, has_aux=has_aux, **grad_options)


@overload
def filter_value_and_grad(
    fun: Callable[_P, _R], *, has_aux: bool = False, **grad_options: Any
) -> Callable[_P, tuple[_R, PyTree]]: ...
@overload
def filter_value_and_grad(
    *, has_aux: bool = False, **grad_options: Any
) -> Callable[[Callable[_P, _R]], Callable[_P, tuple[_R, PyTree]]]: ...
def filter_value_and_grad(
    fun: Callable[..., Any] | None = None, *, has_aux: bool = False, **grad_options: Any
) -> Any:
    """Give the value as well as what [`filter_grad`][jarp_eqx.filter_grad] gives.

    Examples:
        >>> jarp.filter_value_and_grad(lambda p: p[0] ** 2)((jnp.float32(3), "m"))
        (Array(9., dtype=float32), (Array(6., dtype=float32), None))
    """
    return _wrap_grad(eqx.filter_value_and_grad, fun, has_aux=has_aux, **grad_options)
