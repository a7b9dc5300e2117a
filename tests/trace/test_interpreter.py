import jax
import jax.numpy as jnp
import pytest
from marked import JITS, X, doubling, mark, recorded, square
from support import assert_same, primitives

from jarp_eqx.trace import checkpoint, inject


class TestInjectInsideATrace:
    @staticmethod
    def patched(f, values):
        def run(x):
            with inject(values={"h": values}):
                return f(x)

        return run

    @pytest.mark.parametrize(
        "f",
        [
            lambda x: square(x) + square(x) + square(x),
            lambda x: (lambda g: g(x) + 2 * g(x) + 3 * g(x))(jax.jit(square)),
            lambda x: (lambda g: g(x) + 2 * g(x) + 3 * g(x))(jax.checkpoint(square)),
            lambda x: jax.vmap(square)(x * X),
            lambda x: jax.lax.scan(
                lambda c, y: (c + x * square(y), mark(c)), x, X, reverse=True
            ),
            jax.grad(doubling),
            jax.grad(jax.checkpoint(doubling)),
        ],
    )
    def test_it_means_the_same_and_needs_no_host(self, f):
        run, x = self.patched(f, [10.0, 100.0]), jnp.array(1.0)
        assert_same(jax.jit(run)(x), run(x))
        assert not jax.make_jaxpr(run)(x).effects

    def test_traced_values_nesting_and_an_outer_collect(self):
        def f(x):
            inner = self.patched(lambda x: mark(x) + mark(x), [10 * x])
            return self.patched(inner, [0.0, 5.0])(x)

        assert (jax.jit(f)(2.0), jax.grad(f)(2.0)) == (25, 10)
        assert recorded(jax.jit(f), 2.0) == [20, 5]

    @JITS
    def test_the_gradient_reaches_an_injected_value(self, jit):
        f = jit(lambda x: mark(x + 1) ** 2)
        assert jax.grad(lambda h: self.patched(f, [h])(2.0))(3.0) == 6

    def test_a_scan_is_not_unrolled(self):
        def program(length):
            def f(x):
                return jax.lax.scan(lambda c, _: (mark(c), c), x, length=length)

            return primitives(self.patched(f, [1.0, 2.0]), 0.0)

        assert program(3) == program(3000)

    def test_one_key_may_have_several_shapes(self):
        f = jax.jit(lambda x: (mark(x), jax.vmap(mark)(x), mark(x[0])))
        result = jax.jit(self.patched(f, [-X, 7.0, 8.0]))(X)
        assert [part.tolist() for part in result] == [[0, -1, -2], [7, 8, 2], 0]

    def test_a_branch_after_the_last_value_is_left_alone(self):
        def f(x):
            return mark(x) + jax.lax.cond(x > 0, mark, square, x)

        assert jax.jit(self.patched(jax.jit(f), [1.0]))(2.0) == 3

    def test_a_branch_cannot_be_counted(self):
        run = self.patched(lambda x: jax.lax.cond(x > 0, mark, square, x), [1.0])
        with pytest.raises(RuntimeError, match="inside `cond`"):
            jax.jit(run)(1.0)

    def test_a_batched_branch_cannot_be_counted(self):
        f = jax.vmap(lambda x: jax.lax.cond(x > 0, mark, square, x))
        with pytest.raises(ValueError, match=r"`cond`.*Use jax\.lax\.map"):
            jax.jit(self.patched(f, [1.0]))(X)

    def test_a_backward_pass_that_runs_the_checkpoint_again_is_refused(self):
        jitted = jax.jit(square)
        custom = jax.custom_vjp(jnp.sin)
        custom.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jitted(x),))

        def f(x):
            return jitted(x) + jax.grad(custom)(x)

        with pytest.raises(RuntimeError, match="'h' runs in the backward pass"):
            jax.jit(self.patched(f, [5.0]))(jnp.float32(1))

    def test_a_function_with_a_custom_rule_cannot_be_counted(self):
        inner = jax.jit(mark)
        custom = jax.custom_jvp(inner)
        jax.jit(self.patched(inner, [1.0]))(1.0)  # so that it is traced before
        custom.defjvps(lambda tangent, *_: tangent)
        with pytest.raises(RuntimeError, match="inside `custom_jvp_call`"):
            jax.jit(self.patched(custom, [1.0]))(1.0)

    def test_a_traced_integer_is_not_narrowed(self):
        with pytest.raises(TypeError, match="int8, which cannot hold"):
            jax.jit(lambda n: self.patched(mark, [n])(jnp.int8(0)))(300)

    def test_other_checkpoints_are_left_alone(self):
        def f(x):
            other = jax.lax.cond(x > 0, lambda: checkpoint(x, key="other"), lambda: -x)
            return mark(x) + other

        assert jax.jit(self.patched(f, [1.0]))(2.0) == 3
