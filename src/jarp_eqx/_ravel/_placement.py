"""Where the vector is joined and cut: in a compiled program, or on the host."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.sharding import PartitionSpec

# Compiling takes milliseconds for each leaf, so NumPy handles larger trees on CPU.
MAX_COMPILED_LEAVES = 128


def host_target(arrays: Sequence[object], num_leaves: int) -> tuple[bool, Any]:
    """Whether NumPy should do the work, and the device that the input is bound to."""
    if num_leaves <= MAX_COMPILED_LEAVES:
        return False, None
    kinds = set(map(type, arrays))
    if any(issubclass(cls, jax.core.Tracer) for cls in kinds):
        return False, None
    if any(issubclass(cls, np.ndarray) for cls in kinds):
        arrays = [array for array in arrays if not isinstance(array, np.ndarray)]
    shardings = list(map(operator.attrgetter("sharding"), arrays))
    distinct = dict(zip(map(id, shardings), shardings, strict=True))  # hashing is slow
    devices = {device for each in distinct.values() for device in each.device_set}
    if len(devices) > 1 or any(device.platform != "cpu" for device in devices):
        return False, None
    is_bound = any(map(operator.attrgetter("committed"), arrays))
    return True, devices.pop() if is_bound else None


def replicated(array: jax.Array) -> jax.Array:
    """Gather an array with explicit sharding, which JAX will not cut or join."""
    sharding = jax.typeof(array).sharding
    if any(sharding.spec):
        return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))
    return array
