"""Where the vector is joined and cut: in a compiled program, or on the host."""

import collections
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

# Compiling takes milliseconds for each leaf, so NumPy handles larger trees on CPU.
MAX_COMPILED_LEAVES = 128
_BATCH = 32
_BATCHED_TYPES = 4  # each takes one compilation, for a batch of leaves
_SMALL = 1024


def host_target(arrays: Sequence[Any], num_leaves: int) -> tuple[bool, Any]:
    """Whether NumPy should do the work, and the device that the input is bound to."""
    if num_leaves <= MAX_COMPILED_LEAVES:
        return False, None
    kinds = set(map(type, arrays))
    if any(issubclass(cls, jax.core.Tracer) for cls in kinds):
        return False, None
    if np.ndarray in kinds:
        arrays = [array for array in arrays if type(array) is not np.ndarray]
    shardings = list(map(operator.attrgetter("sharding"), arrays))
    distinct = dict(zip(map(id, shardings), shardings, strict=True))  # hashing is slow
    devices = {device for each in distinct.values() for device in each.device_set}
    if len(devices) > 1 or any(device.platform != "cpu" for device in devices):
        return False, None
    is_bound = any(map(operator.attrgetter("committed"), arrays))
    return True, devices.pop() if is_bound else None


def replicated(array: Any) -> Any:
    """Gather an array with explicit sharding, which JAX will not cut or join."""
    sharding = jax.typeof(array).sharding
    if any(sharding.spec):
        return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))
    return array


@jax.jit
def _unstack(batch: Any) -> tuple[Any, ...]:
    return jnp.unstack(batch)


def to_device(arrays: Sequence[np.ndarray], device: Any) -> list[jax.Array]:
    """Move many arrays. Small ones of one type go in batches, which is far quicker."""
    alike = collections.defaultdict(list)
    for index, array in enumerate(arrays):
        if array.size <= _SMALL:
            alike[array.shape, array.dtype].append(index)
    commonest = sorted(alike.values(), key=len)[-_BATCHED_TYPES:]
    moved: list[Any] = [None] * len(arrays)
    for indices in (indices for indices in commonest if len(indices) >= _BATCH):
        padded = indices + indices[: -len(indices) % _BATCH]
        stacked = np.array([arrays[index] for index in padded])
        batches = stacked.reshape(len(padded) // _BATCH, _BATCH, *stacked.shape[1:])
        placed = batches if device is None else jax.device_put(list(batches), device)
        rows = itertools.chain.from_iterable(map(_unstack, placed))
        for index, row in zip(indices, rows, strict=False):
            moved[index] = row
    rest = [index for index, row in enumerate(moved) if row is None]
    copies = jax.device_put([arrays[index].copy() for index in rest], device)
    for index, row in zip(rest, copies, strict=True):
        moved[index] = row
    return moved
