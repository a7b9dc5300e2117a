"""Run each case in the README's table, with each library, and print what happens."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import liblaf.jarp
import paramax
from jaxtyping import Array, Float

import jarp_eqx as jarp

Vector = Float[Array, " n"]


class Plain(eqx.Module):
    a: Vector
    b: Vector


class PlainReordered(eqx.Module):
    b: Vector
    a: Vector


@liblaf.jarp.frozen
class Peer:
    a: Vector = liblaf.jarp.array()
    b: Vector = liblaf.jarp.array()


class Ours(jarp.Module):
    a: Vector = jarp.array(bounds=(0, None))
    b: Vector = jarp.array(trainable=False)


class OursReordered(jarp.Module):
    b: Vector = jarp.array()
    a: Vector = jarp.array()


def wrapped(cls, a, b):
    return cls(a=paramax.Parameterize(jnp.exp, jnp.log(a)), b=paramax.non_trainable(b))


ONES, TWOS, LONG = jnp.ones(1), jnp.full(1, 2.0), jnp.ones(2)


def loss(model):
    return (model.a * model.b).sum()


def reloaded(saved, like):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, saved)
    file.seek(0)
    return paramax.unwrap(eqx.tree_deserialise_leaves(file, like)).a


def carried(fori_loop):
    seen = []

    def body(i, carry):
        seen.append(isinstance(i, jax.core.Tracer))
        return carry

    fori_loop(0, 2, body, (ONES, "m"))
    return "compiled" if all(seen) else "ran in Python"


def traces(filter_jit):
    seen = []
    f = filter_jit(lambda k: seen.append(k))
    f(1), f(1.0)
    return seen


CASES = {
    "the gradient of a fixed array": {
        "paramax": lambda: jax.tree.leaves(
            eqx.filter_grad(lambda m: loss(paramax.unwrap(m)))(
                wrapped(Plain, ONES, TWOS)
            ).b
        ),
        "paramax, with no unwrap": lambda: loss(wrapped(Plain, ONES, TWOS)),
        "Equinox": lambda: eqx.field(trainable=False),
        "liblaf-jarp": lambda: liblaf.jarp.array(trainable=False),
        "ours": lambda: jarp.filter_grad(loss)(Ours(ONES, TWOS)).b,
    },
    "a bounded field, read": {
        "paramax": lambda: wrapped(Plain, ONES, TWOS).a,
        "Equinox": lambda: eqx.field(bounds=(0, None)),
        "liblaf-jarp": lambda: liblaf.jarp.array(bounds=(0, None)),
        "ours": lambda: (Ours(ONES, TWOS).a, jarp.ravel(Ours(ONES, TWOS))[1].lower),
    },
    "a field of the wrong shape": {
        "Equinox": lambda: Plain(ONES, LONG),
        "paramax": lambda: paramax.unwrap(wrapped(Plain, ONES, LONG)),
        "liblaf-jarp": lambda: Peer(ONES, LONG),
        "ours": lambda: Ours(ONES, LONG),
    },
    "a = 1 and b = 2, loaded after the fields were reordered; a is": {
        "Equinox": lambda: reloaded(Plain(ONES, TWOS), PlainReordered(ONES, ONES)),
        "paramax": lambda: reloaded(
            wrapped(Plain, ONES, TWOS), wrapped(PlainReordered, ONES, ONES)
        ),
        "liblaf-jarp": lambda: [
            n for n in dir(liblaf.jarp) if "state" in n or "load" in n
        ],
        "ours": lambda: (
            jarp.load_state_dict(
                OursReordered(TWOS, TWOS), jarp.state_dict(Ours(ONES, TWOS))
            ).a
        ),
    },
    "a string in a loop's carry": {
        "Equinox and paramax": lambda: carried(jax.lax.fori_loop),
        "liblaf-jarp": lambda: carried(liblaf.jarp.fori_loop),
        "ours": lambda: carried(jarp.fori_loop),
    },
    "the traces for 1 and then 1.0": {
        "Equinox and paramax": lambda: traces(eqx.filter_jit),
        "liblaf-jarp": lambda: traces(liblaf.jarp.filter_jit),
        "ours": lambda: traces(jarp.filter_jit),
    },
}

if __name__ == "__main__":
    for case, attempts in CASES.items():
        print(case)
        for library, attempt in attempts.items():
            try:
                outcome = repr(attempt())
            except Exception as error:
                outcome = f"{type(error).__name__}: {error}"
            print(f"  {library}: {' '.join(outcome.split())[:100]}")
