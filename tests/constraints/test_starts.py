"""A start comes back, or is refused: in `parameters` and in `Structure.unconstrain`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jarp_eqx as jarp


def through_parameters(x, bounds):
    params, build = jarp.parameters({"k": x}, bounds={"k": bounds})
    return build(params)["k"]


def through_a_vector(x, bounds):
    flat, structure = jarp.ravel({"k": x, "z": jnp.ones(9)}, bounds={"k": bounds})
    return structure.unravel(structure.constrain(structure.unconstrain(flat)))["k"]


def jitted(round_trip):
    return lambda x, bounds: jax.jit(lambda x: round_trip(x, bounds))(x)


def mapped(round_trip):
    return lambda x, bounds: jax.vmap(lambda x: round_trip(x, bounds))(x[None])[0]


@pytest.mark.parametrize("round_trip", [through_parameters, through_a_vector])
@pytest.mark.parametrize(
    ("x", "bounds"),
    [
        (3.0, (-1e9, 1e9)),
        ([300, 1e-3], (-1e5, 1e5)),
        ([1e-24, 1e22], (0, None)),
        (0.0, (-1, 3)),
        (0.0, (-273.15, None)),
    ],
)
def test_a_start_comes_back(round_trip, x, bounds):
    tolerance = {"atol": 2e-4} if x == 0 else {"rtol": 1e-5}
    np.testing.assert_allclose(round_trip(jnp.array(x), bounds), x, **tolerance)


ADVICE = ["jarp.fit", "widen", "finite value", "open side", "from 0", "64-bit", "scale"]


@pytest.mark.parametrize("round_trip", [through_parameters, jitted(through_parameters)])
@pytest.mark.parametrize(
    ("x", "bounds", "entry", "advice"),
    [
        (0.0, (0, None), "k", ["jarp.fit"]),
        ([1.0, -1.0], (0, None), "k[1]", ["widen"]),
        (np.nan, (0, None), "k", ["finite value"]),
        (0.0, (-1e9, 2e9), "k", ["open side", "64-bit"]),
        ([300, 1e-3], (-1e5, None), "k[1]", ["open side", "64-bit"]),
        ([0.5, 5e-9], (-1, 2), "k[1]", ["from 0", "64-bit"]),
        ([5e-9] * 9, (-1, 2), "k[0]", ["from 0", "64-bit"]),
    ],
)
def test_or_it_is_refused_with_the_advice_that_fits(
    round_trip, x, bounds, entry, advice
):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        jax.block_until_ready(round_trip(jnp.array(x), bounds))
    message = re.search(rf"{re.escape(entry)} is .*", str(caught.value))[0]
    assert [words for words in ADVICE if words in message] == advice


@pytest.mark.parametrize(
    "round_trip",
    [through_a_vector, jitted(through_a_vector), mapped(through_parameters)],
)
def test_the_other_routes_decide_alike(round_trip):
    x = jnp.array([300, 1e-3])
    np.testing.assert_allclose(round_trip(x, (-1e5, 1e5)), x, rtol=1e-5)
    with pytest.raises((ValueError, RuntimeError), match=r"k\[1\] is .*open side"):
        jax.block_until_ready(round_trip(x, (-1e5, None)))


def test_one_bad_start_in_a_batch_raises():
    start = jax.jit(jax.vmap(lambda x: through_parameters(x, (0, None))))
    with pytest.raises(
        RuntimeError, match=r"k has an entry that is not strictly inside.*jarp\.fit"
    ):
        jax.block_until_ready(start(jnp.ones((5, 200)).at[3, 7].set(0)))


def test_64_bit_types_resolve_wide_bounds():
    with jax.enable_x64():
        assert through_parameters(jnp.array(3.0), (-1e9, None)) == pytest.approx(
            3, 1e-5
        )
        with pytest.raises(ValueError, match=r"far away\.$"):
            through_parameters(jnp.array(3.0), (-1e30, None))


@pytest.mark.parametrize("round_trip", [through_parameters, through_a_vector])
def test_values_that_fall_next_to_zero_by_chance_are_accepted(round_trip):
    x = jax.random.normal(jax.random.key(0), (100_000,))
    np.testing.assert_allclose(round_trip(x, (-10, None)), x, atol=1e-5)


POWERS = st.builds(
    lambda sign, power: sign * 10.0**power, st.sampled_from([1, -1]), st.floats(-9, 9)
)


@given(POWERS, POWERS, POWERS | st.just(np.inf))
def test_no_start_moves_in_silence(x, below, above):
    x = jnp.float32(x)
    bounds = jnp.float32(min(x, 0) - abs(below)), jnp.float32(max(x, 0) + abs(above))
    try:
        back = through_parameters(x, bounds)
    except ValueError as error:
        assert re.search(r"64-bit|jarp\.fit", str(error))  # noqa: PT017
    else:
        assert float(back) == pytest.approx(float(x), rel=0.01, abs=0)


def test_an_infinity_without_a_bound_is_no_fault():
    x = jnp.array([-np.inf, 1.0])
    assert through_parameters(x, ([-np.inf, 0], None)).tolist() == [-np.inf, 1]


def test_a_traced_scale_must_be_positive():
    start = jax.jit(lambda size: jarp.parameters(jnp.ones(()), scale={"**": size})[0])
    assert start(2.0) == {"raw": 0.5}
    with pytest.raises((ValueError, RuntimeError), match=r"<root> .*positive scale"):
        jax.block_until_ready(start(-2.0))
