"""What counts as data, and how arrays are cast, gathered, stacked and cut into rows."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import default_registry
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jarp_eqx._text import short

_T = TypeVar("_T")


PyTreeDef = Any  # type checkers take JAX's own class for a variable
AnyArray = jax.Array | np.ndarray

NUMBERS = (bool, int, float, complex)
_OWN_ARRAYS = (jax.Array, jax.core.Tracer, np.generic)
WIDE_DTYPES = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))
TOO_DEEP = (
    "The tree contains itself, or is nested past the recursion limit. "
    "Break the cycle, or flatten the nesting into a list."
)


_PROBE_EVERY = 64
_PROBE: Any = functools.reduce(lambda inner, _: [inner], range(_PROBE_EVERY + 16), None)


def flatten(
    tree: PyTree, is_leaf: Callable[[PyTree], bool] | None = None
) -> tuple[list[Any], PyTreeDef]:
    """Flatten as JAX does, but stop short of the recursion limit.

    If JAX meets that limit inside a module, it never gives the stack back, and every
    later call in the process fails. Meeting it in nested lists is harmless, so now
    and then we flatten some, to see whether there is room.
    """
    nodes, too_deep = 0, False

    def stop(node: object) -> bool:
        nonlocal nodes, too_deep
        nodes += 1
        if not nodes % _PROBE_EVERY and not too_deep:
            try:
                default_registry.flatten(_PROBE)
            except (RecursionError, SystemError):
                too_deep = True
        return too_deep or (is_leaf is not None and is_leaf(node))

    flat = default_registry.flatten(tree, stop)
    if too_deep:
        raise RecursionError(TOO_DEEP)
    return flat


def is_shaped(value: object) -> bool:
    """Whether `value` is an array, or stands for one."""
    return eqx.is_array(value) or isinstance(value, jax.ShapeDtypeStruct)


def is_python_number(value: object) -> bool:
    return isinstance(value, NUMBERS) and not is_shaped(value)  # as `np.float64` is


def is_concrete(value: object) -> TypeGuard[jax.Array]:
    """Whether `value` is a JAX array that is no tracer."""
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def has_tracers(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def eager_if_concrete(tree: PyTree) -> contextlib.AbstractContextManager[object]:
    """Compute at once on a tree without tracers, also under an outer jit."""
    return contextlib.nullcontext() if has_tracers(tree) else jax.core.eval_context()


def on_device(tree: _T) -> _T:
    """Send NumPy constants to the device once, bound to none, even under a trace."""
    with jax.core.eval_context():
        return jax.tree.map(lambda x: x if has_tracers(x) else jax.device_put(x), tree)


def is_deleted(value: object) -> bool:
    """Whether `value` is an array whose buffer is gone, as after donation."""
    return is_concrete(value) and value.is_deleted()


def is_data(value: object, /) -> bool:
    """Tell whether an `auto()` field would treat `value` as data.

    Data is an array, a `jax.ShapeDtypeStruct`, a `jax.Ref`, `None`, or a PyTree that
    holds one or has no leaves. Anything else, Python numbers included, is metadata.

    Examples:
        >>> jarp.tree.is_data({"w": jnp.ones(2), "name": "a"})
        True
        >>> jarp.tree.is_data(jax.new_ref(0.0))
        True
        >>> jarp.tree.is_data((1.0, "a"))
        False
    """
    try:
        leaves, _ = flatten(value)
    except ValueError:  # JAX cannot sort the keys of a dict, so this is no PyTree
        return False
    return not leaves or any(is_shaped(x) or isinstance(x, jax.Ref) for x in leaves)


@functools.cache
def is_numeric(dtype: np.dtype) -> bool:
    is_number = jnp.issubdtype(dtype, jnp.number) and dtype.kind != "m"  # a timedelta
    return is_number or dtype == np.bool_


@functools.cache
def kind_rank(dtype: np.dtype) -> int:
    """Bool, integer, float and complex, from 0 up: none fits into a lower rank."""
    kinds = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating
    return next((i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind)), 5)


def is_complex(dtype: np.dtype) -> bool:
    return dtype.kind == "c"


@functools.cache
def is_integer(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.integer)


def at_least_float32(*dtypes: np.dtype) -> np.dtype:
    """The real dtype to compute in, for values of these dtypes."""
    is_wide = any(dtype in (np.float64, np.complex128) for dtype in dtypes)
    return jax.dtypes.canonicalize_dtype(np.float64 if is_wide else np.float32)


@functools.cache
def _overflows_at(dtype: np.dtype) -> float:
    """The least size that is not rounded down to the largest value of a float dtype."""
    info = jnp.finfo(dtype)
    return float(info.max) + 2.0 ** (math.frexp(float(info.max))[1] - info.nmant - 2)


@functools.cache
def can_lose(source: np.dtype, target: np.dtype) -> bool:
    """Whether `lost_in_cast` could find anything, so that the values must be read."""
    if source == target or source == np.bool_:
        return False
    if not jnp.issubdtype(target, jnp.inexact):
        if not is_integer(source) or not is_integer(target):
            return True
        own, limits = jnp.iinfo(source), jnp.iinfo(target)
        return own.min < limits.min or own.max > limits.max
    if is_integer(source):
        return jnp.iinfo(source).max > 2 ** (jnp.finfo(target).nmant + 1)
    return float(jnp.finfo(source).max) >= _overflows_at(target)


def lost_in_cast(x: AnyArray, target: np.dtype, *, may_round: bool = True) -> AnyArray:
    """The one rule for which entries do not survive a cast.

    An integer or a bool must hold the very value. A float may round it, unless it is
    an integer and `may_round` is off, but must not overflow. This decides without the
    cast, since a compiler may drop one to float and back.
    """
    xp: Any = jnp if isinstance(x, jax.Array) else np
    if not can_lose(x.dtype, target):
        return xp.zeros(x.shape, bool)
    scalar = x.dtype.type
    if is_complex(x.dtype):
        return lost_in_cast(xp.real(x), target) | lost_in_cast(xp.imag(x), target)
    if target == np.bool_:
        return (x != scalar(0)) & (x != scalar(1))
    if not is_integer(x.dtype):
        if not is_integer(target):
            too_large = xp.abs(x) >= scalar(_overflows_at(target))
            has_infinity = np.isinf(np.array(np.inf).astype(target))  # float8 may not
            return too_large & xp.isfinite(x) if has_infinity else too_large
        x, limits = x.astype(float), jnp.iinfo(target)
        return (x != xp.floor(x)) | (x < limits.min) | (x >= float(limits.max + 1))
    own = jnp.iinfo(x.dtype)
    if is_integer(target):
        limits = jnp.iinfo(target)
        low, high = max(own.min, limits.min), min(own.max, limits.max)
        return (x < scalar(low)) | (x > scalar(high))
    unsigned = np.dtype(f"uint{own.bits}")
    size = xp.abs(x).astype(unsigned)
    largest = math.ceil(min(_overflows_at(target), 2**own.bits)) - 1
    too_large = size > unsigned.type(largest)
    if may_round:
        return too_large
    lowest_bit = size ^ (size & (xp.maximum(size, 1) - 1))
    too_fine = (size != 0) & (size >> (jnp.finfo(target).nmant + 1) >= lowest_bit)
    return too_large | too_fine


def x64_is_on() -> bool:
    return jax.config.jax_enable_x64  # pyright: ignore[reportAttributeAccessIssue]


def is_too_wide(dtype: np.dtype) -> bool:
    """Whether JAX would narrow this dtype, since 64-bit types are off."""
    return dtype in WIDE_DTYPES and not x64_is_on()


@functools.lru_cache(maxsize=1024)
def is_lookalike(cls: type) -> bool:
    """Whether this is another library's array, such as a pandas Series or a quantity.

    Subclasses of NumPy's array count, since they may hold more than their numbers.
    """
    is_own = cls is np.ndarray or issubclass(cls, _OWN_ARRAYS)
    return hasattr(cls, "__array__") and not is_own


def _has_unit(value: Any) -> bool:
    cls = type(value)
    # Not `getattr` alone, by which pandas and xarray also give columns and labels.
    own = getattr(value, "__dict__", ())
    names = (name for name in ("unit", "units") if hasattr(cls, name) or name in own)
    if any(getattr(value, name, None) is not None for name in names):
        return True
    # An xarray may wrap a quantity.
    inner = value.data if hasattr(cls, "data") else None
    return is_lookalike(type(inner)) and _has_unit(inner)


def refuse_unit_or_mask(value: Any, subject: str) -> None:
    """Refuse a value whose unit or mask `np.asarray` would drop, also inside lists."""
    cls = type(value)
    if cls is list or cls is tuple:
        for item in () if set(map(type, value)) <= {*NUMBERS} else value:
            refuse_unit_or_mask(item, subject)
    elif not is_lookalike(cls):
        return
    elif _has_unit(value):
        raise ValueError(
            f"{subject}: this {cls.__name__} would lose its unit. Convert it to one "
            "unit, and pass the bare numbers, as in x.to('m').value for astropy or "
            "x.to('m').magnitude for pint."
        )
    elif isinstance(value, np.ndarray) and hasattr(cls, "mask"):
        raise ValueError(
            f"{subject}: a NumPy masked array would lose its mask. Pass "
            "array.filled(value), and keep the mask as an array of its own."
        )


def lookalike_error(value: object, subject: str) -> TypeError:
    return TypeError(
        f"{subject} is a {type(value).__name__}, which JAX does not take for an array. "
        "Convert it with np.asarray(x), or mark its field array(). To leave it out, "
        "name it in exclude=."
    )


def as_plain_numpy(leaf: Any) -> Any:
    """Give a NumPy array the base class and the byte order that JAX needs.

    FITS files hold big-endian arrays. Any other value comes back as it is.
    """
    if not isinstance(leaf, np.ndarray):
        return leaf
    is_native = leaf.dtype.isnative
    return np.asarray(leaf, None if is_native else leaf.dtype.newbyteorder("="))


def is_key(array: PyTree) -> bool:
    return is_shaped(array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_sparse(node: object) -> bool:
    """Whether this is one of JAX's sparse matrices, whose values are its `data`."""
    # By name, since importing `jax.experimental.sparse` is slow.
    return any(base.__name__ == "JAXSparse" for base in type(node).__mro__)


def is_number_list(value: object) -> bool:
    """Whether `value` is a list, nested or not, of scalars that live on the host."""
    return isinstance(value, list) and all(
        isinstance(item, (*NUMBERS, np.number, np.bool_)) or is_number_list(item)
        for item in value
    )


def gathered(array: object) -> np.ndarray:
    """The whole of a concrete array. If it spans processes, they must all ask."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        from jax.experimental.multihost_utils import process_allgather

        with jax.core.eval_context():
            array = process_allgather(array, tiled=True)
    return np.asarray(array)


def all_gathered(arrays: Sequence[object]) -> list[np.ndarray]:
    """`gathered` for several, with every copy under way before the first wait."""
    for array in arrays:
        if isinstance(array, jax.Array) and array.is_fully_replicated:
            array.copy_to_host_async()
    return list(map(gathered, arrays))


def to_host_array(value: object, subject: str) -> np.ndarray:
    """Copy numbers into a NumPy array of the dtype that JAX would give them.

    JAX itself would wrap an integer that is too wide, and may share the memory of
    a NumPy array that its owner goes on to change.
    """
    refuse_unit_or_mask(value, subject)
    try:
        original = as_plain_numpy(np.asarray(value))
    except ValueError:
        raise ValueError(
            f"{subject}: the rows of {short(value)} differ in length. "
            "Pad them, or pass a list of arrays."
        ) from None
    if not is_numeric(original.dtype):
        if isinstance(value, int) or is_number_list(value):
            raise ValueError(
                f"{subject}: {short(value)} does not fit any integer dtype. Use floats."
            )
        raise TypeError(
            f"{subject}: expected numbers, got {short(value)}. Pass a number or a "
            "numeric array, or mark the field static() or auto()."
        )
    dtype = jax.dtypes.canonicalize_dtype(original.dtype)
    if dtype != original.dtype and (lost := lost_in_cast(original, dtype)).any():
        raise ValueError(
            f"{subject}: {original[lost].flat[0]} does not fit {dtype}. "
            "Enable 64-bit types with jax.config.update('jax_enable_x64', True)."
        )
    return original.astype(dtype)


def from_numpy(leaf: PyTree, subject: str = "a NumPy array") -> PyTree:
    """Apply `to_host_array` to a NumPy value, and leave any other as it is."""
    is_numpy = isinstance(leaf, np.ndarray | np.generic)
    return to_host_array(leaf, subject) if is_numpy else leaf


def abstract(array: Any) -> jax.ShapeDtypeStruct:
    """Keep what a trace depends on, and let go of the contents."""
    return jax.ShapeDtypeStruct(
        array.shape,
        jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True),
        weak_type=getattr(array, "weak_type", False),
    )


def replicated(array: jax.Array) -> jax.Array:
    """Gather an array with explicit sharding, which JAX will not cut or join."""
    sharding = jax.typeof(array).sharding
    if any(sharding.spec):
        return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))
    return array


# Compiling takes milliseconds for each operand and result, so programs stay this small.
MAX_FUSED = 32

_stack = jax.jit(jnp.stack)
_concatenate = jax.jit(jnp.concatenate)


def _groups(items: Sequence[_T]) -> list[Sequence[_T]]:
    return [items[i : i + MAX_FUSED] for i in range(0, len(items), MAX_FUSED)]


def stack_arrays(arrays: Sequence[ArrayLike]) -> Array:
    """`jnp.stack`, for any number of arrays."""
    shapes = list(map(np.shape, arrays))
    if len(set(shapes)) > 1:
        other = next(i for i, shape in enumerate(shapes) if shape != shapes[0])
        raise ValueError(
            f"the shape is {shapes[0]} in member 0, but {shapes[other]} in member "
            f"{other}. Pad them to one shape."
        )
    if getattr(arrays[0], "dtype", None) == jax.dtypes.float0:  # `jnp` refuses these
        return np.zeros((len(arrays), *shapes[0]), jax.dtypes.float0)  # pyright: ignore[reportReturnType]
    stacks = list(map(_stack, _groups(arrays)))
    while len(stacks) > 1:
        stacks = list(map(_concatenate, _groups(stacks)))
    return stacks[0]


@functools.partial(jax.jit, static_argnums=2)
def _some_rows(array: Array, start: int, count: int) -> Sequence[Array]:
    return jnp.unstack(jax.lax.dynamic_slice_in_dim(array, start, count))


def rows_of(array: AnyArray) -> list[AnyArray]:
    """`list(array)`, with one program however long it is."""
    if isinstance(array, np.ndarray):
        return list(array)
    rows, count = [], min(len(array), MAX_FUSED)
    while len(rows) < len(array):
        start = min(len(rows), len(array) - count)  # the last group overlaps
        rows[start:] = _some_rows(array, start, count)
    return rows


def one_member(leaf: PyTree, depth: int) -> PyTree:
    """A stand-in for a leaf of a batch, less its leading axes. It holds no data."""
    if isinstance(leaf, np.ndarray | np.generic):
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape[depth:])
    if is_shaped(leaf):
        return jax.ShapeDtypeStruct(leaf.shape[depth:], leaf.dtype)
    return leaf
