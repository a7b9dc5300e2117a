"""`composite`: a function as one named operation."""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar, overload

import equinox as eqx
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._internals import jit_is_disabled
from jarp_eqx._partition._skeleton import split
from jarp_eqx._paths._parts import never, parts
from jarp_eqx._text import short
from jarp_eqx._transforms._signatures import (
    by_name,
    by_position,
    keyword_slots,
    signature_parameters,
)
from jarp_eqx.trace._contexts import Overrides, overrides
from jarp_eqx.trace._jax_internals import custom_rule_depth

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclasses.dataclass
class Override:
    """An open `trace.override` block. It is part of JAX's cache keys.

    Attributes:
        name: The composite that it replaces.
        token: Stands for `fn` in those keys, without keeping it alive.
        fn: The replacement, until the block closes.
        depth: If the block is inside a traced function, its `custom_rule_depth`.
    """

    name: str
    token: Hashable
    fn: Any = dataclasses.field(compare=False)
    depth: int | None

    def _is_around_custom_rule(self) -> bool:
        return self.depth is not None and custom_rule_depth() > self.depth

    def __hash__(self) -> int:
        # As with the hash of a `Mode`, a jitted function is traced again in there, so
        # that its composites can refuse. JAX 0.10 may find the old trace all the same.
        return hash((self.name, self.token, self.depth, self._is_around_custom_rule()))

    def refuse_custom_rule(self) -> None:
        """Raise if the block is traced, and has a function with a custom rule in it.

        JAX traces the rule only when a transform needs it, which may be after the block
        has closed. The rule would then call the original composite.
        """
        if self._is_around_custom_rule():
            raise RuntimeError(
                f"override of {self.name!r} is inside a traced function, and the "
                "composite is inside a function with a custom rule, such as "
                "custom_vjp. JAX may trace that rule after the block has closed. Put "
                "the block outside every transform, or inside that function and its "
                "rules."
            )


def check_name(name: object) -> None:
    dotted = r"[A-Za-z]\w*(\.\w+)+"
    if not isinstance(name, str) or not re.fullmatch(dotted, name, re.ASCII):
        raise ValueError(
            f"A composite's name needs a dotted namespace, such as 'mylib.softmax', "
            f"of ASCII letters, digits and underscores, a letter first; got {name!r}."
        )


def _attribute(value: object) -> object:
    """Write metadata as something that MLIR can hold."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else str(value)
    if isinstance(value, tuple | list):
        return tuple(map(_attribute, value))
    if isinstance(value, np.dtype):
        return value.name
    return getattr(value, "__name__", None) or short(value)


def _attributes(
    fn: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> dict[str, object]:
    """The metadata of a call by path, defaults included."""
    defaults = {
        p.name: p.default for p in signature_parameters(fn) if p.default is not p.empty
    }
    attributes = {}
    for name, argument in (defaults | by_name(fn, args, kwargs)).items():
        if isinstance(argument, tuple | list) and not split(argument)[0]:
            attributes[name] = _attribute(argument)  # one attribute, such as `axes`
            continue
        for part in parts(argument, name, opens=never, as_written=True):
            is_array = part.is_leaf and eqx.is_array(part.value)
            is_metadata = not (part.is_node or is_array)
            if is_metadata and part.value is not None and not part.is_hidden:
                attributes[part.path] = _attribute(part.value)
    return attributes


@overload
def composite(
    fn: Callable[_P, _R], /, *, name: str, version: int = 0
) -> Callable[_P, _R]: ...
@overload
def composite(
    *, name: str, version: int = 0
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
def composite(
    fn: Callable[..., Any] | None = None, /, *, name: str, version: int = 0
) -> Any:
    """Mark a function as one named operation that a compiler may recognise.

    A call lowers to a `stablehlo.composite`. The arrays in the arguments become its
    operands. Their metadata becomes its attributes, except for `None` and for fields
    with `repr=False`.

    Under `grad`, `jvp` and `vmap`, the function's own operations take the place of
    the composite. `checkify` does not look inside a composite.

    Args:
        fn: The function that defines the operation. Leave it out to get a decorator.
        name: A name with a dotted namespace, such as `"mylib.softmax"`.
        version: A number by which a compiler can tell revisions of the operation apart.

    Examples:
        >>> @jarp.composite(name="demo.total")
        ... def total(x, axis):
        ...     return x.sum(axis)
        >>> total(jnp.ones((2, 3)), 1)
        Array([3., 3.], dtype=float32)
        >>> lowered = jarp.filter_jit(total).lower(jnp.ones(2), 0)
        >>> 'stablehlo.composite "demo.total"' in lowered.as_text()
        True
    """
    check_name(name)
    if type(version) is not int or not 0 <= version < 2**31:
        raise ValueError(f"version={version!r} is not valid; use an int from 0 up.")
    if fn is None:
        return functools.partial(composite, name=name, version=version)
    if not callable(fn):
        raise TypeError(f"composite takes a function, got {short(fn)}.")
    slots = keyword_slots(fn)

    def call(*args: object, **kwargs: object) -> PyTree:
        active = overrides.value
        for index in reversed(range(len(active))):
            if active[index].name == name:
                active[index].refuse_custom_rule()
                # Inside the replacement, the name means what it did before the block.
                with overrides(Overrides(active[:index] + active[index + 1 :])):
                    return active[index].fn(*args, **kwargs)
        if jit_is_disabled():
            return fn(*args, **kwargs)

        from jarp_eqx.trace._composite_primitive import bind  # on first use

        args = by_position(slots, args, kwargs)  # the order of the operands
        return bind(fn, args, kwargs, name, version, _attributes(fn, args, kwargs))

    return functools.update_wrapper(call, fn, updated=())
