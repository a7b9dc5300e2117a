"""One of the two processes of `test_distributed.py`: `RANK PORT FOLDER`."""

import functools
import pickle
import sys
import warnings
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax
from jaxtyping import Array, Float
from support import restore_with_orbax

import jarp_eqx as jarp
from jarp_eqx import trace

# Orbax uses names that JAX has deprecated.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import orbax.checkpoint as ocp

# The results whose first item is to stay sharded.
SHARDED = ("step", "capture", "orbax")


class Model(jarp.Module):
    weight: Float[Array, "units inputs"] = jarp.array()
    gain: Float[Array, " units"] = jarp.array(bounds=(0.0, 2.0))
    offset: Float[Array, " units"] = jarp.array(trainable=False)
    power: int = jarp.static(default=2)
    rate: float | Array = jarp.auto(default=0.1)

    def __call__(self, x):
        h = trace.checkpoint(jnp.tanh(self.weight @ x + self.offset), key="h")
        return jnp.sum(self.gain * h**self.power)


def problem():
    rng = np.random.default_rng(0)
    model = Model(rng.normal(size=(8, 3)), rng.uniform(0.5, 1.5, 8), rng.normal(size=8))
    return model, jnp.asarray(rng.normal(size=(12, 3)))


def loss(model, x):
    return jnp.mean((jax.vmap(model)(x) - 4) ** 2)


@jarp.filter_jit
def step(model, x):
    value, grads = jarp.filter_value_and_grad(loss)(model, x)
    updates = jax.tree.map(lambda g: -model.rate * g, grads)
    return eqx.apply_updates(model, updates), value


def through_orbax(state, like, folder):
    with (
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        ocp.StandardCheckpointer() as checkpointer,
    ):
        checkpointer.save(folder, state)
        checkpointer.wait_until_finished()
        return restore_with_orbax(checkpointer, folder, like)


def work(model, x, folder):
    """The same code runs on one device and across the processes."""
    trained, value = step(model, x)
    flat, structure = jarp.ravel(trained)
    jitted_flat, jitted_structure = jarp.filter_jit(jarp.ravel)(trained)
    like = jarp.replace(model, offset=0 * model.offset, rate=0.5)
    restored = through_orbax(jarp.state_dict(trained), like, folder)
    params, build = jarp.parameters(trained)
    capture = trace.capture(loss, "h")
    _, values = capture(model, x)
    return {
        "step": (trained, value),
        "ravel": (flat, jitted_flat, structure.lower, structure.upper),
        "unravel": (
            structure.unravel(flat / 2),
            jarp.filter_jit(lambda s, v: s.unravel(v / 2))(jitted_structure, flat),
        ),
        "structure": (structure == jitted_structure, structure == jarp.ravel(like)[1]),
        "unconstrain": structure.unconstrain(flat),
        "donation": after_donation(like),
        "capture": (values["h"][0], jarp.filter_jit(capture)(model, x)),
        "parameters": (params, build(params), build.log_det(params)),
        "orbax": (restored, restored.rate),
    }


def after_donation(model):
    """A structure has its own copy of the arrays that are left out of the vector."""
    model = jax.tree.map(lambda x: x + 0.25, model)
    keys = jax.vmap(jax.random.key)((9 * model.gain).astype(int))
    flat, structure = jarp.ravel((model, keys))
    jax.jit(jnp.negative, donate_argnums=0)(model.offset).block_until_ready()
    assert model.offset.is_deleted()
    model, keys = structure.unravel(flat)
    return model, jax.random.key_data(keys)


def gather(tree):
    """The leaves, each whole and in NumPy."""

    def whole(x):
        spread = isinstance(x, jax.Array) and not x.is_fully_addressable
        return np.asarray(process_allgather(x, tiled=True) if spread else x)

    return [whole(leaf) for leaf in jax.tree.leaves(tree)]


def local_rows(tree):
    """How many rows of each array this process holds, copies included."""
    leaves = jax.tree.leaves(tree)
    return [sum(len(shard.data) for shard in x.addressable_shards) for x in leaves]


def shard(tree, axis_type):
    mesh = jax.make_mesh((jax.device_count(),), ("i",), (axis_type,))
    return jax.device_put(tree, NamedSharding(mesh, P("i")))


def refusal(axis_type):
    """The error for a value that is out of bounds in the last process only."""
    try:
        jarp.replace(problem()[0], gain=shard(np.float32([1] * 7 + [3]), axis_type))
    except ValueError as error:
        return str(error)
    return None


def main(rank, port, folder):
    # Gloo would listen on the host name's address, and JAX has no option for that.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
    )
    results = work(*shard(problem(), AxisType.Auto), folder / "checkpoint")
    report = {
        "results": {name: gather(tree) for name, tree in results.items()},
        "local rows": {name: local_rows(results[name][0]) for name in SHARDED},
        "refusals": [refusal(AxisType.Auto), refusal(AxisType.Explicit)],
    }
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(report))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
