"""Calls on large arrays, and beside large things that they should leave alone."""

import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from timing import compare, report

import jarp_eqx as jarp


def _compare(case, contenders):
    waiting = {k: lambda f=f: jax.block_until_ready(f()) for k, f in contenders.items()}
    compare(case, waiting, rounds=31)


def _peak(fn, *args):
    """Bytes at most: Python's and NumPy's in a first call, and the program's own."""
    jax.jit(fn).lower(*args)  # or importing and tracing would count
    tracemalloc.start()
    jax.block_until_ready(fn(*args))
    on_host = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    program = jax.jit(fn).lower(*args).compile().memory_analysis()
    return on_host + program.temp_size_in_bytes + program.output_size_in_bytes


def _megabytes(count):
    return f"{count / 1e6:.3g} MB"


def _bounded_vector(size, text):
    tree = {"a": jnp.ones(()), "w": jnp.ones(size - 2), "z": jnp.ones(())}

    def ravel(tree=tree, bounds={"**": (0, None)}):  # noqa: B006
        return jarp.ravel(tree, bounds=bounds)

    contenders = {"ours": lambda: ravel()[0], "no bounds": lambda: ravel(tree, None)[0]}
    _compare(f"`ravel` with bounds, {text} entries", contenders)
    u, structure = ravel()
    by_hand = jax.jit(jnp.exp)
    contenders = {
        "ours": lambda: structure.constrain(u),
        "`jnp.exp`": lambda: by_hand(u),
    }
    _compare(f"`constrain`, {text} entries", contenders)
    for name, peak in [
        ("`ravel`", _peak(lambda tree: ravel(tree)[0], tree)),
        ("`constrain`", _peak(ravel()[1].constrain, u)),
    ]:
        case = f"peak memory of that {name}"
        report(case, peak, {"the vector": u.nbytes}, _megabytes)


def bounded_vectors():
    _bounded_vector(10**6, "1e6")
    _bounded_vector(10**7, "1e7")


def few_bounds():
    tree = {"a": jnp.ones(()), "w": jnp.ones(10**7), "z": jnp.ones(())}
    flat, structure = jarp.ravel(tree)

    def ravel(tree):
        return jarp.ravel(tree, bounds={"a": (0, 2), "z": (0, None)})[0]

    for case, fn in {
        "peak memory of `ravel`, two of 1e7 entries bounded": ravel,
        "the same under `eval_shape`": lambda tree: jax.eval_shape(ravel, tree).ndim,
    }.items():
        report(case, _peak(fn, tree), {"the vector": flat.nbytes}, _megabytes)
    contenders = {"ours": lambda: structure.log_det(flat), "`sum`": flat.sum}
    _compare("`log_det`, 1e7 entries with no bounds", contenders)


def entry_mask():
    is_free = np.arange(2 * 10**7) % 7 > 0
    flat, structure = jarp.ravel({"w": jnp.ones(is_free.size)}, select={"w": is_free})
    jitted = jax.jit(jarp.Structure.unravel)
    contenders = {
        "ours": lambda: structure.unravel(flat),
        "under jit": lambda: jitted(structure, flat),
    }
    _compare("`unravel` with a mask of 2e7 entries", contenders)


class Tagger(jarp.Module):
    weight: jax.Array = jarp.array()
    table: jax.Array = jarp.array(trainable=False)
    words: object = jarp.static()


class Bounded(jarp.Module):
    weight: jax.Array = jarp.array(bounds=(0, None))


class Unbounded(jarp.Module):
    weight: jax.Array = jarp.array()


class Data(eqx.Module):
    rows: np.ndarray

    def compute(self):
        return self.rows[::1000].sum()

    total = jarp.derived(compute)


def left_alone():
    x, words = jnp.ones(1000), list(map(str, range(100_000)))
    gradient = jarp.filter_grad(lambda model: model.weight.sum())
    for name, call in {"`mask`": jarp.tree.mask, "`filter_grad`": gradient}.items():
        for kind in (tuple, list):
            ours, bare = Tagger(x, x, kind(words)), Tagger(x, x, kind())
            contenders = {
                "ours": lambda f=call, model=ours: f(model).weight,
                "no words": lambda f=call, model=bare: f(model).weight,
            }
            _compare(f"{name} beside a {kind.__name__} of 100,000 words", contenders)
    contenders = {
        "ours": lambda: Bounded(x).weight,
        "no bounds": lambda: Unbounded(x).weight,
    }
    _compare("construction with a bounded field of 4 kB", contenders)
    data = Data(np.ones(25_000_000, "f4"))
    contenders = {"ours": lambda: data.total, "computing it": data.compute}
    _compare("a `derived` value beside 100 MB of NumPy", contenders)
