import json
import subprocess
import sys

USER_FILE = """
from collections.abc import Callable
from typing import assert_type

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

import jarp_eqx as jarp


@jarp.define
class Model:
    weight: Float[Array, " n"] = jarp.array()
    name: str = jarp.static(default="model")
    activation: Callable = jarp.auto(factory=lambda: jnp.tanh)

    @jarp.filter_jit
    def apply(self, x: Array) -> Array:
        return self.activation(self.weight * x)


class Spring(jarp.Module):
    stiffness: Array = jarp.array()
    size: int = eqx.field(static=True)
    unit: str = jarp.field(static=True, default="N/m", kw_only=True)


@jarp.frozen(kw_only=True)
class Point:
    x: Array = jarp.array()


@jarp.frozen_static
class Config:
    steps: int


@jarp.filter_jit(donate="none")
@jarp.typed
def loss(model: Model, x: Array, *, scale: float = 1.0) -> Array:
    return scale * model.apply(x).sum()


class Rod(jarp.Module):
    x: Float[Array, " n"] = jarp.array()


class Mass(jarp.Module):
    x: Array = jarp.array(bounds=(0, None), trainable=False)

    @jarp.derived
    def total(self) -> Array:
        return self.x.sum()


assert_type(jarp.ravel(Mass(jnp.ones(1)))[1].unravel([1.0]), Mass)
assert_type(Mass(jnp.ones(1)).total, Array)
params, build = jarp.parameters(Rod(jnp.ones(1)), bounds={"x": (0, None)})
assert_type(build, jarp.Builder[Rod])
assert_type(build(params), Rod)
assert_type(build(optax.apply_updates(params, params)), Rod)
assert_type(build.log_det(params), Array)


class Bare(eqx.Module):
    x: Array = jarp.array()


class Ensemble(jarp.Module):
    rods: jarp.Batch[Rod, " b"]


@jarp.typed(share_axes=True)
def tips(rods: jarp.Batch[Rod, "*b"]) -> jarp.Batch[Rod, "*b"]:
    assert_type(rods, Rod)
    return rods


Bare()  # with Equinox's base class, a marker passes for a default
x = jnp.ones(2)
assert_type(tips(Ensemble(Rod(x)).rods), Rod)
model = Model(x)
model.name = "other"
assert_type(loss(model, x, scale=2), Array)
assert_type(model.apply(x), Array)
assert_type(loss.lower(model, x).as_text(), str)
assert_type(jarp.replace(Spring(x, 2), size=3), Spring)
assert_type(jarp.fori_loop(0, Config(2).steps, lambda i, m: m, model), Model)
assert_type(jarp.ravel(Point(x=x)), tuple[jax.Array, jarp.Structure[Point]])
with jarp.options(fallback="raise"), jarp.trace.collect() as got:
    assert_type(jarp.trace.checkpoint(model, key="m"), Model)
print(got["m"])

Model()  # error
tips(x)  # error
tips(Rod(x)).length  # error
Rod([1.0, 2.0])  # error
Spring(x)  # error
Point(x)  # error
Config()  # error
loss(model)  # error
loss(model, x, scale="large")  # error
model.apply()  # error
jarp.set_options(fallback="loud")  # error
"""


def test_pyright_flags_exactly_the_mistakes(tmp_path):
    (tmp_path / "user.py").write_text(USER_FILE)
    command = [
        "-m",
        "pyright",
        "--outputjson",
        "--pythonpath",
        sys.executable,
        "user.py",
    ]
    result = subprocess.run(
        [sys.executable, *command], cwd=tmp_path, capture_output=True, text=True
    )
    diagnostics = json.loads(result.stdout)["generalDiagnostics"]
    flagged = {diagnostic["range"]["start"]["line"] for diagnostic in diagnostics}
    lines = enumerate(USER_FILE.splitlines())
    assert flagged == {i for i, line in lines if line.endswith("# error")}, diagnostics
