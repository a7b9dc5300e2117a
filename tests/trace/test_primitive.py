import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from marked import JITS, X, doubling, mark, recorded, square
from support import assert_same, primitives

import jarp_eqx as jarp
from jarp_eqx import trace
from jarp_eqx.trace import collect, inject


def injected(f, values):
    def run(x):
        with inject(values={"h": values}):
            return f(x)

    return run


@pytest.mark.parametrize("seven", [7, np.int32(7), jnp.array(7)])
def test_constants_are_recorded_each_time_they_run(seven):
    def branch(p):
        return jax.lax.cond(p, lambda: mark(seven), lambda: mark(seven + 1))

    def loop():
        return jax.lax.scan(lambda c, _: (c, mark(seven)), 0, length=3)

    assert recorded(jax.jit(lambda: mark(seven))) == [7]
    assert recorded(jax.jit(branch), True) == [7]
    assert recorded(jax.jit(loop)) == [7] * 3


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (doubling, 1.0, [1, 2, 4]),
        (jax.grad(doubling), 1.0, [1, 2, 4]),
        (jax.grad(jax.checkpoint(doubling)), 1.0, [1, 2, 4]),
        (jax.grad(jax.grad(jax.checkpoint(doubling))), 1.0, [1, 2, 4]),
        (
            lambda x: jarp.while_loop(lambda c: c < 3, lambda c: mark(c) + 1, x),
            0,
            [0, 1, 2],
        ),
        (jax.grad(square), 2.0, [3]),
        (jax.hessian(square), 2.0, [3]),
        (jax.grad(jax.checkpoint(square)), 2.0, [3]),
        (jax.grad(jax.grad(jax.checkpoint(jax.jit(square)))), 2.0, [3]),
        (jax.vmap(square), X, [1, 2, 3]),
        (jax.vmap(jax.grad(square)), X, [1, 2, 3]),
        (jax.vmap(jax.vmap(mark)), jnp.arange(6).reshape(2, 3), [0, 1, 2, 3, 4, 5]),
        (jax.vmap(mark, 1), jnp.arange(4).reshape(2, 2), [[0, 2], [1, 3]]),
    ],
)
def test_once_each_in_order_and_a_replay_gives_the_same(f, x, expected, jit):
    f = jit(f)
    assert recorded(f, x) == expected
    with collect() as got:
        f(x)
    with inject(values=got), collect() as again:
        f(x + 1) if "while" not in primitives(f, x) else f(x)
    assert_same(again, got)


@JITS
def test_gradients_stop_only_at_an_injected_value(jit):
    f = jit(jax.grad(lambda x: x * mark(x)))
    with inject(values={"h": [5.0]}):
        assert [f(jnp.array(2.0)), f(jnp.array(2.0))] == [5, 4]


def test_a_checkpoint_in_a_linear_operator():
    with jax.numpy_dtype_promotion("standard"), collect() as got:
        x, _ = jax.scipy.sparse.linalg.bicgstab(lambda x: mark(2 * x), X)
    assert_same(x, X / 2, rtol=1e-5)
    assert got["h"]


BLOCKS = pytest.mark.parametrize(
    "block", [collect, lambda: inject(values={"h": [5.0]})], ids=["collect", "inject"]
)
MARKS = pytest.mark.parametrize("mark", [mark, jax.jit(mark)], ids=["plain", "jitted"])


def count_to_two(x, mark=mark, loop=jax.lax.while_loop):
    return loop(lambda c: c < 2, lambda c: mark(c) + 1, x)


class TestBatchedControlFlow:
    """`vmap` would run a checkpoint for elements that a Python loop skips."""

    @staticmethod
    def in_condition(x, mark=mark, loop=jax.lax.while_loop):
        return loop(lambda c: mark(c) < 2, lambda c: c + 1, x)

    @staticmethod
    def branch(x, mark=mark, cond=jax.lax.cond):
        return cond(x > 0, mark, lambda x: mark(x - 5), x)

    @BLOCKS
    @MARKS
    @pytest.mark.parametrize("lax", [jax.lax, jarp.lax])
    @pytest.mark.parametrize(
        ("f", "name"),
        [(branch, "cond"), (count_to_two, "while_loop"), (in_condition, "while_loop")],
    )
    def test_it_is_refused(self, block, mark, lax, f, name):
        batched = jax.vmap(lambda x: f(x, mark, getattr(lax, name)))
        with pytest.raises(ValueError, match=rf"`{name}`.*Use jax\.lax\.map"), block():
            batched(X)
        assert batched(X).tolist() == ([-5, 1, 2] if name == "cond" else [2, 2, 2])

    @pytest.mark.parametrize("f", [branch, count_to_two, in_condition])
    def test_map_records_what_a_python_loop_does(self, f):
        with jax.disable_jit():
            expected = recorded(lambda: [f(x) for x in X])
        assert recorded(jax.lax.map, f, X) == expected != []

    def test_a_predicate_that_every_element_shares_is_no_trouble(self):
        def branch(x):
            return jax.lax.cond(X[1] > 0, mark, lambda x: mark(-x), x)

        def loop(x):
            step = lambda c: (c[0] + 1, 2 * mark(c[1]))  # noqa: E731
            return jax.lax.while_loop(lambda c: c[0] < 2, step, (0, x))

        assert recorded(jax.vmap(branch), X) == [0, 1, 2]
        assert recorded(jax.hessian(self.branch), 1.0) == [1]
        assert recorded(jax.vmap(loop), X) == [0, 1, 2, 0, 2, 4]

    def test_a_batched_loop_inside_a_shared_branch_is_refused(self):
        f = jax.vmap(lambda x: jax.lax.cond(X[1] > 0, count_to_two, jnp.sin, x))
        with pytest.raises(ValueError, match="`while_loop`"):
            recorded(f, X)


@BLOCKS
@MARKS
class TestAWhileLoopThatJaxSplits:
    REFUSAL = r"'h' is inside a `while_loop` that JAX may run twice.*Use a scan"

    def test_under_grad_of_remat(self, block, mark):
        f = jax.checkpoint(lambda x: x * count_to_two(0.0, mark))
        with pytest.raises(RuntimeError, match=self.REFUSAL), block():
            jax.grad(f)(2.0)
        assert recorded(f, 2.0) == [0, 1]

    def test_under_linearize(self, block, mark):
        with pytest.raises(RuntimeError, match=self.REFUSAL), block():
            jax.linearize(lambda x: count_to_two(x, mark), 0.0)

    def test_not_under_jvp_or_beside_a_gradient(self, block, mark):
        def beside(x):
            return x * count_to_two(0.0, mark)

        with block() as got:
            slope = jax.grad(beside)(2.0)
        assert slope == (6 if got is None else 2)  # `inject` yields nothing
        assert recorded(jax.grad(beside), 2.0) == [0, 1]
        assert recorded(jax.jacfwd(lambda x: count_to_two(x, mark)), 0.0) == [0, 1]


def test_a_split_loop_is_refused_though_its_function_was_split_before():
    jitted = jax.jit(lambda x: mark(x))
    assert recorded(jax.grad(jax.checkpoint(lambda x: x * jitted(0.0))), 2.0) == [0]
    f = jax.checkpoint(lambda x: x * count_to_two(0.0, jitted))
    with pytest.raises(RuntimeError, match="`while_loop` that JAX may run twice"):
        recorded(jax.grad(f), 2.0)


def test_a_transform_refuses_a_split_loop_as_it_does_any_while_loop():
    f = jax.grad(jax.checkpoint(lambda x: x * count_to_two(0.0)))
    with pytest.raises(RuntimeError, match=r"patch cannot reach.*`while_loop`"):
        trace.patch(f, {"h": lambda h, n: h})(2.0)


def in_custom_jvp(x):
    custom = jax.custom_jvp(lambda x: times_itself(x))
    custom.defjvps(lambda tangent, _, x: 2 * x * tangent)
    return custom(x)


def in_custom_vjp(x):
    custom = jax.custom_vjp(lambda x: times_itself(x))
    custom.defvjp(lambda x: (custom(x), x), lambda x, cotangent: (2 * x * cotangent,))
    return custom(x)


def in_branch(x):
    return jax.lax.cond(X[1] > 0, mark, jnp.sin, x)


def scan_of(inner, is_invariant):
    one = X[1]

    def step(carry, _):
        return carry * inner(one if is_invariant else carry), None

    return lambda x: jax.lax.scan(step, x, length=3)[0]


@pytest.mark.parametrize("inner", [in_custom_jvp, in_custom_vjp, in_branch])
def test_grad_of_scan_does_not_lose_a_checkpoint_in_a_construct(inner):
    for outer in (lambda f: f, jax.checkpoint):
        assert recorded(jax.grad(outer(scan_of(inner, False))), 1.0) == [1, 1, 1]
    invariant = jax.grad(scan_of(inner, True))
    if jax.__version_info__ >= (0, 12, 2):
        assert recorded(invariant, 1.0) == [1, 1, 1]
    else:
        with pytest.raises(RuntimeError, match=r"'h' .* would run it only once"):
            recorded(invariant, 1.0)


@pytest.mark.parametrize("outer", [lambda f: f, jax.checkpoint])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("constant", [False, True])
def test_grad_of_scan_keeps_a_loop_invariant_checkpoint_in_it(outer, inner, constant):
    @jax.value_and_grad
    @outer
    def f(w):
        def step(c, _):
            return c * inner(mark)(X[2] if constant else w), None

        return jax.lax.scan(step, w, length=3)[0]

    w = jnp.float32(2)
    hoists = jax.__version_info__ < (0, 12, 2)
    if hoists and inner is jax.checkpoint and (constant or outer is jax.checkpoint):
        with pytest.raises(RuntimeError, match=r"'h' .* would run it only once"):
            recorded(f, w)
        return
    assert recorded(f, w) == [2, 2, 2]
    assert jarp.trace.capture(f)(w)[1]["h"].tolist() == [2, 2, 2]
    run = injected(f, [5.0])
    assert run(w) == jax.jit(run)(w) == (40, 20 if constant else 60)


class TestLimits:
    """What `jax.debug.print` does too, and programs that were traced before a tool."""

    @staticmethod
    def unbatched_value(see):
        jax.vmap(lambda x: x + see(X[1]))(X)

    @staticmethod
    def unused_composite_of_jax(see):
        unused = jax.lax.composite(see, "test.unused")
        jax.jit(lambda x: (unused(x), see(x))[1])(2.0)

    @staticmethod
    def loop_that_masks_its_finished_elements(see):
        def loop(*args):
            return eqx.internal.while_loop(*args, max_steps=4, kind="lax")

        jax.vmap(lambda x: count_to_two(x, see, loop))(X)

    @staticmethod
    def rule_that_calls_its_function_twice(see):
        custom = jax.custom_jvp(see)
        custom.defjvps(lambda tangent, _, x: tangent * see(x))
        jax.grad(custom)(2.0)

    @pytest.mark.parametrize(
        "run",
        [
            unbatched_value,
            unused_composite_of_jax,
            loop_that_masks_its_finished_elements,
            rule_that_calls_its_function_twice,
        ],
    )
    def test_a_checkpoint_runs_as_often_as_a_debug_callback(self, run):
        seen = []

        def see(x):
            jax.debug.callback(lambda x: seen.append(x.item()), x, ordered=True)
            return x

        run(see)
        jax.effects_barrier()
        assert recorded(run, mark) == seen != []

    def test_a_program_that_was_traced_before_has_no_checkpoints(self):
        jitted = jax.jit(square)

        def convert():  # Equinox traces only a function that has a closure
            return eqx.filter_closure_convert(lambda x: jitted(x), X[1])

        before = convert()
        assert recorded(before, X[1]) == []
        assert trace.capture(before)(X[1]) == (4, {})
        with pytest.raises(ValueError, match=r"traced before.*filter_closure_convert"):
            trace.capture(before, "h")(X[1])
        assert recorded(lambda x: convert()(x), X[1]) == [2]
        assert trace.capture(lambda x: convert()(x))(X[1])[1]["h"].tolist() == [2]

    def test_programs_compiled_ahead_of_time_ignore_blocks(self):
        compiled = jax.jit(square).lower(2.0).compile()
        assert recorded(compiled, 2.0) == []
        with pytest.raises(ValueError, match="key 'h'"), inject(values={"h": [5.0]}):
            compiled(2.0)


def times_itself(x):
    return mark(x) * x


@pytest.fixture
def turn_on():
    before = {}

    def turn_on(option):
        if option not in jax.config.values:
            pytest.skip(f"This JAX has no {option}.")
        before[option] = jax.config.values[option]
        jax.config.update(option, True)

    yield turn_on
    for option, value in before.items():
        jax.config.update(option, value)


class TestNewVersionsOfConstructs:
    """JAX has options that swap in its next `checkpoint`, `scan` and custom rules."""

    TWO = jnp.float32(2)

    @staticmethod
    def traced_tools(f):
        return [
            lambda x: trace.capture(f)(x)[1]["h"][0],
            lambda x: trace.grad(f)(x)["h"][0],
            trace.patch(f, {"h": lambda h, n: 5.0}),
            jax.jit(injected(f, [5.0])),
        ]

    def check_blocks(self, f):
        assert recorded(f, self.TWO) == [2]
        assert injected(f, [5.0])(self.TWO) == 10

    @pytest.mark.parametrize("option", ["jax_remat3", "jax_scan3"])
    def test_one_that_loses_checkpoints_is_refused(self, turn_on, option):
        f = jax.jit(lambda x: times_itself(x))
        turn_on(option)
        blocks = lambda x: recorded(f, x), injected(f, [5.0])
        for tool in (*blocks, *self.traced_tools(f)):
            with pytest.raises(RuntimeError, match=f"`{option}` on.*'h'.*off"):
                tool(self.TWO)
        assert f(self.TWO) == 4

    @pytest.mark.parametrize(
        ("option", "f", "reason"),
        [
            ("jax_custom_jvp3", in_custom_jvp, "`custom_jvp`"),
            ("jax_custom_vjp3", in_custom_vjp, "`custom_vjp`"),
        ],
    )
    def test_only_blocks_reach_into_the_others(self, turn_on, option, f, reason):
        turn_on(option)
        if jax.__version_info__ < (0, 12):
            with pytest.raises(RuntimeError, match=f"`{option}` on"):
                recorded(f, self.TWO)
            return
        self.check_blocks(f)
        assert recorded(jax.jit(lambda x: (f(x), x)[1]), self.TWO) == [2]
        for tool in self.traced_tools(f):
            with pytest.raises(RuntimeError, match=f"'h', which is inside {reason}"):
                tool(self.TWO)

    def test_a_mark_that_was_not_found_raises(self, monkeypatch):
        monkeypatch.setattr(
            "jarp_eqx.trace._evaluator.inner_programs", lambda *_: ("hidden", [])
        )
        with pytest.raises(RuntimeError, match="an operation that hides its program"):
            trace.capture(jax.jit(lambda x: mark(x)))(self.TWO)
