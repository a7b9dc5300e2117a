"""`ravel` and `unravel`, warm and on a first call."""

import jax.numpy as jnp
import liblaf.jarp
from jax.flatten_util import ravel_pytree
from timing import cold, compare, report, warm

import jarp_eqx as jarp


def _arrays(count):
    return {f"a{i}": jnp.full(1 + i % 4, i, float) for i in range(count)}


def warm_calls():
    arrays = _arrays(100)
    tree = arrays | {f"s{i}": str(i) for i in range(100)}
    flat, ours = jarp.ravel(tree)
    _, peer = liblaf.jarp.ravel(tree)
    _, unravel = ravel_pytree(arrays)
    contenders = {
        "ours": lambda: jarp.ravel(tree)[0],
        "liblaf-jarp": lambda: liblaf.jarp.ravel(tree)[0],
        "`ravel_pytree`": lambda: ravel_pytree(arrays)[0],
    }
    compare("`ravel`, 100 arrays and 100 strings", contenders)
    contenders = {
        "ours": lambda: ours.ravel(tree),
        "liblaf-jarp": lambda: peer.ravel(tree),
    }
    compare("`Structure.ravel`, the same", contenders)
    contenders = {
        "ours": lambda: ours.unravel(flat),
        "liblaf-jarp": lambda: peer.unravel(flat),
        "`ravel_pytree`": lambda: unravel(flat),
    }
    compare("`unravel`, the same", contenders)


def _first_calls(module, count):
    return cold(
        f"""
        import jax, numpy as np, {module} as library
        tree = jax.device_put([np.full(1 + i % 4, i, "f4") for i in range({count})])
        """,
        "flat, structure = library.ravel(tree); flat.block_until_ready()",
        "jax.block_until_ready(structure.unravel(flat))",
    )


def _first_constrain(count):
    return cold(
        f"""
        import jax, numpy as np, jarp_eqx as jarp
        tree = jax.device_put([np.full(1 + i % 4, 1, "f4") for i in range({count})])
        u, structure = jarp.ravel(tree, bounds={{"*": (0, 2)}})
        """,
        "structure.constrain(u).block_until_ready()",
    )[0]


def many_leaves():
    ours, peer = _first_calls("jarp_eqx", 3000), _first_calls("liblaf.jarp", 3000)
    for name, a, b in zip(("ravel", "unravel"), ours, peer, strict=True):
        report(f"first `{name}`, 3,000 leaves", a, {"liblaf-jarp": b})
    larger = sum(_first_calls("jarp_eqx", 30_000))
    report("first round trip, 30,000 leaves", larger, {"3,000 leaves": sum(ours)})
    many, few = map(_first_constrain, (3000, 300))
    report("first `constrain`, 3,000 leaves", many, {"300 leaves": few})

    def round_trip(count):
        tree = _arrays(count)

        def run():
            flat, structure = jarp.ravel(tree)
            return structure.unravel(flat)

        return run

    sizes = {count: round_trip(count) for count in (10, 100, 1000, 10_000)}
    times = warm(sizes, rounds=21, seconds_per_round=0.2)  # several calls of each size
    for count in (100, 1000, 10_000):
        case = f"warm round trip, {count:,} leaves"
        report(case, times[count], {f"{count // 10:,} leaves": times[count // 10]})
