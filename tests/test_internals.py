"""Each detail of Python, JAX and Equinox that `_internals.py` relies on still holds."""

import dataclasses

import equinox as eqx
import jax
import pytest
from support import answers

from jarp_eqx import _internals


def test_methods_that_dataclasses_wrote_are_told_from_written_ones():
    @dataclasses.dataclass(frozen=True)
    class Point:
        x: int

        def __repr__(self):
            return "a point"

    generated = Point.__init__, Point.__eq__, Point.__hash__
    others = Point.__repr__, object.__eq__, None
    assert all(map(_internals.is_generated, generated))
    assert not any(map(_internals.is_generated, others))


@pytest.mark.parametrize(
    ("transform", "is_tracing", "is_staging"),
    [
        (lambda f: f, False, False),
        (jax.vmap, True, False),
        (jax.jacrev, True, False),
        (jax.jacfwd, True, False),
        (jax.jit, True, True),
        (lambda f: jax.jit(jax.vmap(f)), True, True),
        (lambda f: jax.jit(jax.jacrev(f)), True, True),
    ],
)
def test_the_kinds_of_trace(transform, is_tracing, is_staging):
    assert answers(_internals.is_tracing, transform) == [is_tracing]
    assert answers(_internals.is_staging, transform) == [is_staging]


@pytest.mark.parametrize("value", [False, True])
def test_inference_mode_shows_its_value_to_the_object_that_it_reads(value):
    seen = []

    class Probe:
        def __getattribute__(self, name):
            if name == "inference":
                seen.append(_internals.inference_mode_wants())
            return object.__getattribute__(self, name)

    assert not hasattr(Probe(), "inference")
    eqx.nn.inference_mode([Probe()], value)
    assert seen[:2] == [None, value]
