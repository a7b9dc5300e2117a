"""Run a program with a tool's work in place of its marks.

This uses JAX's less stable interfaces. Every encounter of a mark takes one row of its
key's inputs and gives one row of its outputs. The counts are known before anything
runs, so a `scan` stays a `scan`, with those rows among its `xs` and `ys`.
"""

import dataclasses
import functools
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jaxtyping import Array, PyTree

from jarp_eqx._core._contexts import Params, Watch
from jarp_eqx.trace._mark_primitive import mark_p
from jarp_eqx.trace._site import Mark, resharded

# For each key, arrays with a leading axis over its encounters. JAX would sort a plain
# dict, and keys need not be comparable.
Rows = OrderedDict[Hashable, list[Array]]
Results = tuple[Sequence[Array], Rows]
# From a job's data, a mark, its arrays and its row of inputs, to the arrays that the
# program goes on with, and a row of outputs.
Visit = Callable[
    [PyTree, Mark, Sequence[Array], Sequence[Array]],
    tuple[Sequence[Array], Sequence[Array]],
]

# The calls whose bodies run once, whatever their names in this version of JAX.
_CALLS = {"jit", "remat2", "closed_call", "call", "eval_jaxpr"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """What a tool does at its marks. As a PyTree, it lets JAX reuse our programs."""

    watch: Watch = dataclasses.field(metadata={"static": True})
    visit: Visit = dataclasses.field(metadata={"static": True})
    data: PyTree


def runs(primitive: Primitive, params: Params) -> int | None:
    """How often a primitive runs the program inside it, if that is known."""
    if primitive.name == "scan":
        return params["length"]
    return 1 if primitive.name in _CALLS else None


def body(params: Params) -> list[JaxprEqn]:
    return [equation for jaxpr in jaxprs_in_params(params) for equation in jaxpr.eqns]


def is_mark(primitive: Primitive, params: Params, watch: Watch) -> bool:
    return primitive is mark_p and params["mark"].watch == watch


def marks(
    equations: Iterable[JaxprEqn], watch: Watch, times: int = 1, place: str = ""
) -> Iterator[tuple[JaxprEqn, int, str]]:
    """Yield each mark, how often it runs, and the construct that hides it if any."""
    for equation in equations:
        primitive, params = equation.primitive, equation.params
        if is_mark(primitive, params, watch):
            yield equation, times, place
        elif (inner := runs(primitive, params)) is None:
            yield from marks(body(params), watch, 0, place or primitive.name)
        else:
            yield from marks(body(params), watch, times * inner, place)


def counts(equations: Iterable[JaxprEqn], watch: Watch) -> Counter[Hashable]:
    """The encounters of each key. One in a `scan` of no steps is there with 0."""
    found: Counter[Hashable] = Counter()
    for equation, times, place in marks(equations, watch):
        if not place:
            found[equation.params["mark"].site.key] += times
    return found


class _StandIn(Primitive):
    """Replaces a primitive, so that `eval_jaxpr` calls us and does all the rest."""

    multiple_results = True

    def __init__(self, bind: Callable[..., Sequence[Array]]) -> None:
        super().__init__("stand_in")
        self.bind = bind


def evaluate(
    jaxpr: Jaxpr, job: Job, inputs: Rows, operands: Sequence[Array]
) -> Results:
    """Run a program, with `inputs` for exactly the encounters in it."""
    equations = list(jaxpr.eqns)
    found = [counts([equation], job.watch) for equation in equations]
    shares = {}
    for key, arrays in inputs.items():
        sizes = [inside[key] for inside in found if key in inside]
        shares[key] = [iter(jax.lax.split(array, sizes)) for array in arrays]
    parts: dict[Hashable, list[list[Array]]] = {}

    def run(index: int, /, *operands: Array, **params: object) -> Sequence[Array]:
        own = Rows((k, list(map(next, shares[k]))) for k in shares if k in found[index])
        results, outputs = apply(
            jaxpr.eqns[index].primitive, params, job, own, operands
        )
        for key, arrays in outputs.items():
            parts.setdefault(key, []).append(arrays)
        return results

    for index, equation in enumerate(equations):
        if found[index]:
            stand_in = _StandIn(functools.partial(run, index))
            equations[index] = equation.replace(primitive=stand_in)
    program = getattr(jaxpr, "jaxpr", jaxpr).replace(eqns=equations)
    results = jax.core.eval_jaxpr(program, getattr(jaxpr, "consts", ()), *operands)
    return results, Rows(
        (key, list(map(_joined, zip(*rows, strict=True))))
        for key, rows in parts.items()
    )


def _joined(parts: Sequence[Array]) -> Array:
    return jax.lax.concatenate([resharded(part, parts[0]) for part in parts], 0)


def apply(
    primitive: Primitive,
    params: Params,
    job: Job,
    inputs: Rows,
    operands: Sequence[Array],
) -> Results:
    """Run a mark, or a call or `scan` that has marks inside."""
    if primitive is mark_p:
        mark: Mark = params["mark"]
        row = [jnp.squeeze(array, 0) for array in inputs.get(mark.site.key, ())]
        results, outputs = job.visit(job.data, mark, operands, row)
        return results, Rows({mark.site.key: [jnp.expand_dims(x, 0) for x in outputs]})
    (name,) = {"jaxpr", "call_jaxpr"} & params.keys()
    jaxpr = params[name]
    if primitive.name == "scan":
        outer, _ = primitive.abstract_eval(*map(jax.typeof, operands), **params)
        # What is stacked has one more axis outside the body than in it.
        pairs = zip(outer, jaxpr.out_avals, strict=True)
        num_carry = sum(a.ndim == b.ndim for a, b in pairs)
        settings = num_carry, params["length"], params["reverse"], params["unroll"]
        call = jax.jit(_function(_scan, jaxpr, *settings))
    elif primitive.name == "jit":
        call = jax.jit(
            _function(evaluate, jaxpr),
            in_shardings=(None, None, _shardings(params["in_shardings"])),
            out_shardings=(_shardings(params["out_shardings"]), None),
        )
    elif primitive.name == "remat2":
        call = jax.checkpoint(  # pyright: ignore[reportPrivateImportUsage]
            _function(evaluate, jaxpr),
            policy=params["policy"],
            prevent_cse=bool(np.any(params["prevent_cse"])),
        )
    else:
        call = _function(evaluate, jaxpr)
    return call(job, inputs, list(operands))


def _shardings(given: Sequence[object]) -> list[jax.sharding.Sharding | None]:
    return [s if isinstance(s, jax.sharding.Sharding) else None for s in given]


_functions: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Callable[..., Results]]] = (
    weakref.WeakKeyDictionary()
)


def _function(
    run: Callable[..., Results], jaxpr: Jaxpr, *settings: Hashable
) -> Callable[..., Results]:
    """Bind `run` to a program, as the same function each time: JAX caches by that."""
    alive = weakref.ref(jaxpr)

    def marked(job: Job, inputs: Rows, operands: Sequence[Array]) -> Results:
        return run(alive(), job, inputs, operands, *settings)

    return _functions.setdefault(jaxpr, {}).setdefault((run, settings), marked)


def _scan(
    jaxpr: Jaxpr,
    job: Job,
    inputs: Rows,
    operands: Sequence[Array],
    num_carry: int,
    length: int,
    reverse: bool,
    unroll: int,
) -> Results:
    pairs = zip(operands, jaxpr.in_avals, strict=True)
    num_fixed = sum(x.ndim == aval.ndim for x, aval in pairs)  # pyright: ignore[reportAttributeAccessIssue]
    consts, xs = operands[: num_fixed - num_carry], operands[num_fixed:]
    init = operands[num_fixed - num_carry : num_fixed]
    per_step = counts(jaxpr.eqns, job.watch)

    def step(carry: Sequence[Array], x: Results) -> tuple[Sequence[Array], Results]:
        results, outputs = evaluate(jaxpr, job, x[1], [*consts, *carry, *x[0]])
        return results[:num_carry], (results[num_carry:], outputs)

    def in_order(array: Array) -> Array:  # of execution, from that of the steps
        return array[::-1] if reverse else array

    by_step = Rows(
        (key, [in_order(a.reshape(length, per_step[key], *a.shape[1:])) for a in rows])
        for key, rows in inputs.items()
    )
    carry, (ys, outputs) = jax.lax.scan(
        step, init, (xs, by_step), length, reverse, unroll
    )
    return [*carry, *ys], jax.tree.map(
        lambda array: jax.lax.collapse(in_order(array), 0, 2), outputs
    )
