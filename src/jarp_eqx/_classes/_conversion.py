"""What a marker does with a value: it makes it arrays, or boxes it as metadata."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._classes._storage import box
from jarp_eqx._partition._arrays import (
    NUMBERS,
    as_plain_numpy,
    flatten,
    is_data,
    is_lookalike,
    is_numeric,
    kind_rank,
    lost_in_cast,
    refuse_unit_or_mask,
    to_host_array,
)
from jarp_eqx._partition._metadata import is_flat
from jarp_eqx._partition._optree import flatten_in_order
from jarp_eqx._paths._parts import Declared, below, declared_by
from jarp_eqx._text import short
from jarp_eqx._typecheck import ArrayHint


def _is_scalar_list(value: object) -> bool:
    """Whether `value` is a list of scalars, nested or not.

    JAX's scalars count, since a number becomes one when it is traced.
    """
    return isinstance(value, list) and all(
        isinstance(item, NUMBERS)
        or _is_scalar_list(item)
        or (eqx.is_array(item) and item.ndim == 0 and is_numeric(item.dtype))
        for item in value
    )


def _widened(value: Any, kind: type[float | complex]) -> object:
    """A Python number or NumPy array as floats or complex ones, if none is lost."""
    if type(value) in (int, float):
        return kind(value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    dtype = jax.dtypes.canonicalize_dtype(kind)
    if not 1 <= kind_rank(value.dtype) < kind_rank(dtype):
        return value
    is_lost = lost_in_cast(
        as_plain_numpy(np.asarray(value)), dtype, may_round=False
    ).any()
    return value if is_lost else value.astype(dtype)


def _vanishes(value: Any, array: np.ndarray) -> bool:
    """Whether nothing is left of a value in 32 bits. XLA takes even 1e-40 for zero."""
    is_narrow = array.dtype in (np.float32, np.complex64)
    if not is_narrow or getattr(value, "dtype", None) == array.dtype:
        return False
    return bool(np.all(np.abs(array) < np.finfo(np.float32).tiny) and np.any(value))


def _refuse_lookalikes(metadata: object, subject: str) -> None:
    try:
        leaves, _ = flatten(metadata, is_flat)
    except ValueError:  # JAX cannot sort the keys of a dict, so this is no PyTree
        return
    for cls in filter(is_lookalike, map(type, leaves)):
        raise TypeError(
            f"{subject}: auto() would take this {cls.__name__} for metadata, which is "
            "never traced or fitted. Convert it to one unit if it has any, and then to "
            "an array. Or mark it static()."
        )


def _to_array(
    value: object, subject: str, hint: ArrayHint
) -> jax.Array | jax.ShapeDtypeStruct:
    if isinstance(value, jax.ShapeDtypeStruct):
        return value
    if isinstance(value, jax.Array):
        is_weak = getattr(value, "weak_type", False)
        return jax.lax.convert_element_type(value, value.dtype) if is_weak else value
    refuse_unit_or_mask(value, subject)
    if is_lookalike(type(value)):
        value = np.asarray(value)
    widened = value
    if hint.kind is not None:
        widened = jax.tree.map(functools.partial(_widened, kind=hint.kind), value)
    scalars = jax.tree.leaves(widened) if isinstance(value, list) else []
    on_host = [scalar for scalar in scalars if not isinstance(scalar, jax.Array)]
    if len(on_host) < len(scalars):
        numbers, dtype = to_host_array(on_host, subject), jnp.result_type(*scalars)
        if (lost := lost_in_cast(numbers, dtype)).any():
            raise ValueError(
                f"{subject}: {numbers[lost][0]} does not fit {dtype}, the dtype of the "
                "other items. Cast them to a wider one."
            )
        return _to_array(jnp.asarray(widened), subject, hint)
    array = to_host_array(widened, subject)
    # The tail of a Gaussian may round to zero, but something has to be left.
    if _vanishes(value, array):
        raise ValueError(
            f"{subject}: {short(value)} does not fit {array.dtype}, where it is 0. "
            "Use smaller units, or enable 64-bit types with "
            "jax.config.update('jax_enable_x64', True)."
        )
    return jnp.asarray(array)


def _to_arrays(tree: PyTree, subject: str, hint: ArrayHint) -> PyTree:
    if not jax.tree_util.is_tree_node(type(tree)):
        return _to_array(tree, subject, hint)
    flatten(tree)  # refuses a cycle

    def is_one_array(node: object) -> bool:
        return _is_scalar_list(node) and not (hint.is_list and node is tree)

    # Unlike `jax.tree.map`, this keeps the order of dicts.
    _, treedef = flatten_in_order(tree, is_one_array)
    return treedef.unflatten(
        _to_array(leaf, below(subject, keys), hint)
        for keys, leaf in jax.tree.leaves_with_path(tree, is_one_array)
    )


@dataclasses.dataclass(eq=False)
class Converter(Declared):
    """The converter that Equinox runs for a marked field.

    Attributes:
        own: The user's converter.
        subject: `Class.field`, for errors.
        is_hidden: Whether the field is `repr=False`, so that no error shows its value.
        read_hint: Reads the annotation. It is first called at the first conversion,
            when the names in the annotation exist.
    """

    own: Callable[[Any], object] | None = None
    subject: str = "field"
    is_hidden: bool = False
    read_hint: Callable[[], ArrayHint] = ArrayHint

    def __call__(self, value: Any) -> Any:
        return self.give_role(value if self.own is None else self.own(value))

    def give_role(self, value: object) -> object:
        """Give the form in which a value is stored. Doing it twice changes nothing."""
        if self.role == "array":
            return self._as_arrays(value)
        if self.role == "static":
            return box(value, self.subject)
        if self.role == "auto" and not is_data(value):
            _refuse_lookalikes(value, self.subject)
            return box(value, self.subject)
        return value

    def _as_arrays(self, value: object) -> PyTree:
        try:
            if self.bounds is None:
                return _to_arrays(value, self.subject, self.read_hint())
            # Under jit a number would become a tracer, whose bounds cannot be checked.
            with jax.ensure_compile_time_eval():
                return _to_arrays(value, self.subject, self.read_hint())
        except (TypeError, ValueError) as error:
            if not self.is_hidden:
                raise
            kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"{self.subject}: the hidden {type(value).__name__} does not fit an array. "
            "Pass numbers that JAX can hold, or mark the field static() or auto()."
        )


def users_converter(field: dataclasses.Field[Any]) -> Callable[[Any], object] | None:
    convert = field.metadata.get("converter")
    return convert.own if isinstance(convert, Converter) else convert


def converters_of(cls: type) -> Mapping[str, Converter]:
    return cast(Mapping[str, Converter], declared_by(cls))


def convert_arrays_early(module: Any) -> None:
    """Let `__post_init__` compute with arrays: Equinox converts only after it."""
    state, fields = vars(module), module.__dataclass_fields__
    for name, converter in converters_of(type(module)).items():
        # A user's converter must run just once, so its field has to wait.
        if converter.role == "array" and users_converter(fields[name]) is None:
            # `__post_init__` may still set the field, or replace a value that is wrong.
            with (
                contextlib.suppress(KeyError, TypeError, ValueError),
                jax.ensure_compile_time_eval(),
            ):
                state[name] = converter.give_role(state[name])
