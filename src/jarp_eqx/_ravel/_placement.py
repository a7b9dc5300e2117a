"""Where the vector is joined and cut: in a compiled program, or on the host."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.sharding import PartitionSpec

# Compiling takes milliseconds for each leaf, so NumPy handles larger trees on CPU.
MAX_COMPILED_LEAVES = 128
_BATCH = 32


def host_target(arrays: Sequence[Any], num_leaves: int) -> tuple[bool, Any]:
    """Whether NumPy should do the work, and the device that the input is bound to."""
    if num_leaves <= MAX_COMPILED_LEAVES:
        return False, None
    if any(issubclass(cls, jax.core.Tracer) for cls in set(map(type, arrays))):
        return False, None
    placed = [array for array in arrays if not isinstance(array, np.ndarray)]
    shardings = {array.sharding for array in placed}
    devices = {device for sharding in shardings for device in sharding.device_set}
    if len(devices) > 1 or any(device.platform != "cpu" for device in devices):
        return False, None
    return True, devices.pop() if any(array.committed for array in placed) else None


def replicated(array: Any) -> Any:
    """Gather an array with explicit sharding, which JAX will not cut or join."""
    sharding = jax.typeof(array).sharding
    if any(sharding.spec):
        return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))
    return array


@jax.jit
def _transfer(*arrays: Any) -> tuple[Any, ...]:
    return arrays


def to_device(arrays: Sequence[np.ndarray], device: Any) -> list[jax.Array]:
    """Move many small arrays. A jit call does it several times faster than a put."""
    if device is not None:
        return jax.device_put(list(arrays), device)
    alike = collections.defaultdict(list)
    for index, array in enumerate(arrays):
        alike[array.shape, array.dtype].append(index)
    moved: dict[int, Any] = {}
    for indices in alike.values():
        for start in range(0, len(indices) - _BATCH + 1, _BATCH):
            batch = indices[start : start + _BATCH]
            moved.update(
                zip(batch, _transfer(*(arrays[i] for i in batch)), strict=True)
            )
    rest = [index for index in range(len(arrays)) if index not in moved]
    moved.update(zip(rest, jax.device_put([arrays[i] for i in rest]), strict=True))
    return [moved[index] for index in range(len(arrays))]
