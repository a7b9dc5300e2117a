"""Run a program with a tool's work in place of its marks.

This uses JAX's less stable interfaces. Every encounter of a mark takes one row of its
key's inputs and gives one row of its outputs. The counts are known before anything
runs, so a `scan` stays a `scan`, with those rows among its `xs` and `ys`.
"""

import dataclasses
import functools
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, primitives, unmapped_aval
from jax.interpreters import ad
from jaxtyping import Array, PyTree

from jarp_eqx._partition._arrays import abstract
from jarp_eqx._partition._skeleton import Skeleton, partition
from jarp_eqx._transforms._tracer_text import refuse_tracer_text
from jarp_eqx.trace._contexts import Mode, Params, Request, checkpoint_mode
from jarp_eqx.trace._errors import in_batched_control_flow, listed, out_of_reach
from jarp_eqx.trace._jax_internals import inner_programs, refused_by
from jarp_eqx.trace._primitive import checkpoint_p
from jarp_eqx.trace._values import CheckpointInfo, Mark, resharded
from jarp_eqx.tree._describe import diff

# For each key, arrays with a leading axis over its encounters. JAX would sort a plain
# dict, and keys need not be comparable.
ArraysByKey = OrderedDict[Hashable, list[Array]]
Results = tuple[Sequence[Array], ArraysByKey]
# `visit(data, mark, arrays, inputs)` does the work of a tool at one encounter. It
# returns the arrays that the program continues with, and the tool's outputs.
Visit = Callable[
    [PyTree, Mark, Sequence[Array], Sequence[Array]],
    tuple[Sequence[Array], Sequence[Array]],
]

# The calls whose bodies run once.
_CALLS = {
    primitives.jit_p,
    primitives.remat_p,
    primitives.call_p,
    primitives.closed_call_p,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visitor:
    """What a tool does at its marks. As a PyTree, it lets JAX reuse our programs."""

    request: Request = dataclasses.field(metadata={"static": True})
    visit: Visit = dataclasses.field(metadata={"static": True})
    data: PyTree


def run_count(primitive: Primitive, params: Params) -> int | None:
    """How often a primitive runs the program inside it, if that is known."""
    if primitive is primitives.scan_p:
        return params["length"]
    return 1 if primitive in _CALLS else None


def inner_equations(primitive: Primitive, params: Params) -> tuple[str, list[JaxprEqn]]:
    name, programs = inner_programs(primitive, params)
    return name, [equation for jaxpr in programs for equation in jaxpr.eqns]


def is_mark(primitive: Primitive, params: Params, request: Request) -> bool:
    action = params["action"] if primitive is checkpoint_p else None
    return isinstance(action, Mark) and action.request == request


def find_marks(
    equations: Iterable[JaxprEqn], request: Request, times: int = 1, construct: str = ""
) -> Iterator[tuple[JaxprEqn, int, str]]:
    """Yield each mark, how often it runs, and the construct that hides it if any."""
    for equation in equations:
        primitive, params = equation.primitive, equation.params
        name, inside = inner_equations(primitive, params)
        if is_mark(primitive, params, request):
            yield equation, times, construct
        elif (inner := run_count(primitive, params)) is None:
            yield from find_marks(inside, request, 0, construct or name)
        else:
            yield from find_marks(inside, request, times * inner, construct)


def count_encounters(
    equations: Iterable[JaxprEqn], request: Request
) -> Counter[Hashable]:
    """How often each key is met. A key in a `scan` of length 0 is listed, with 0."""
    counts: Counter[Hashable] = Counter()
    for equation, times, construct in find_marks(equations, request):
        if not construct:
            counts[equation.params["action"].info.key] += times
    return counts


class _FunctionAsPrimitive(Primitive):
    """A function that takes the place of an equation's primitive.

    This lets `eval_jaxpr` do the evaluation, with its name scopes and source lines,
    and call us only for the equations that have marks in them.
    """

    multiple_results = True

    def __init__(self, bind: Callable[..., Sequence[Array]]) -> None:
        super().__init__("function")
        self.bind = bind


def evaluate(
    jaxpr: Jaxpr, visitor: Visitor, inputs: ArraysByKey, operands: Sequence[Array]
) -> Results:
    """Run a program, with `inputs` for exactly the encounters in it."""
    equations = list(jaxpr.eqns)
    counts = [count_encounters([equation], visitor.request) for equation in equations]
    # Cut the inputs of each key into one piece for each equation that meets the key.
    pieces = {}
    for key, arrays in inputs.items():
        sizes = [count[key] for count in counts if key in count]
        pieces[key] = [iter(jax.lax.split(array, sizes)) for array in arrays]
    output_pieces: dict[Hashable, list[list[Array]]] = {}

    def run(index: int, /, *operands: Array, **params: object) -> Sequence[Array]:
        own_inputs = ArraysByKey(
            (key, list(map(next, pieces[key])))
            for key in pieces
            if key in counts[index]
        )
        results, outputs = evaluate_equation(
            jaxpr.eqns[index].primitive, params, visitor, own_inputs, operands
        )
        for key, arrays in outputs.items():
            output_pieces.setdefault(key, []).append(arrays)
        return results

    for index, equation in enumerate(equations):
        if counts[index]:
            function = _FunctionAsPrimitive(functools.partial(run, index))
            equations[index] = equation.replace(primitive=function)
    program = getattr(jaxpr, "jaxpr", jaxpr).replace(eqns=equations)
    results = jax.core.eval_jaxpr(program, getattr(jaxpr, "consts", ()), *operands)
    return results, ArraysByKey(
        (key, list(map(_concatenate, zip(*rows, strict=True))))
        for key, rows in output_pieces.items()
    )


def _concatenate(parts: Sequence[Array]) -> Array:
    return jax.lax.concatenate([resharded(part, parts[0]) for part in parts], 0)


def evaluate_equation(
    primitive: Primitive,
    params: Params,
    visitor: Visitor,
    inputs: ArraysByKey,
    operands: Sequence[Array],
) -> Results:
    """Run a mark, or a call or `scan` that has marks inside."""
    if primitive is checkpoint_p:
        mark: Mark = params["action"]
        row = [jnp.squeeze(array, 0) for array in inputs.get(mark.info.key, ())]
        results, outputs = visitor.visit(visitor.data, mark, operands, row)
        return results, ArraysByKey(
            {mark.info.key: [jnp.expand_dims(x, 0) for x in outputs]}
        )
    (name,) = {"jaxpr", "call_jaxpr"} & params.keys()
    jaxpr = params[name]
    if primitive is primitives.scan_p:
        outer, _ = primitive.abstract_eval(*map(jax.typeof, operands), **params)
        # The parameters that count the carry differ between versions of JAX. A carry
        # has the same rank outside the body as inside, and a stacked output does not.
        pairs = zip(outer, jaxpr.out_avals, strict=True)
        num_carry = sum(a.ndim == b.ndim for a, b in pairs)
        settings = num_carry, params["length"], params["reverse"], params["unroll"]
        call = jax.jit(_cached_function(_evaluate_scan, jaxpr, *settings))
    elif primitive is primitives.jit_p:
        call = jax.jit(
            _cached_function(evaluate, jaxpr),
            in_shardings=(None, None, _shardings(params["in_shardings"])),
            out_shardings=(_shardings(params["out_shardings"]), None),
        )
    elif primitive is primitives.remat_p:
        call = jax.checkpoint(  # pyright: ignore[reportPrivateImportUsage]
            _cached_function(evaluate, jaxpr),
            policy=params["policy"],
            prevent_cse=bool(np.any(params["prevent_cse"])),
        )
    else:
        call = _cached_function(evaluate, jaxpr)
    return call(visitor, inputs, list(operands))


def _shardings(given: Sequence[object]) -> list[jax.sharding.Sharding | None]:
    return [s if isinstance(s, jax.sharding.Sharding) else None for s in given]


_cached_functions: weakref.WeakKeyDictionary[
    Jaxpr, dict[Hashable, Callable[..., Results]]
] = weakref.WeakKeyDictionary()


def _cached_function(
    run: Callable[..., Results], jaxpr: Jaxpr, *settings: Hashable
) -> Callable[..., Results]:
    """Bind `run` to a program, and return the same function object each time.

    JAX caches by the identity of a function, so a new one would be compiled again.
    """
    jaxpr_ref = weakref.ref(jaxpr)  # a strong one would keep the cache entry alive

    def marked(
        visitor: Visitor, inputs: ArraysByKey, operands: Sequence[Array]
    ) -> Results:
        return run(jaxpr_ref(), visitor, inputs, operands, *settings)

    return _cached_functions.setdefault(jaxpr, {}).setdefault((run, settings), marked)


def _evaluate_scan(
    jaxpr: Jaxpr,
    visitor: Visitor,
    inputs: ArraysByKey,
    operands: Sequence[Array],
    num_carry: int,
    length: int,
    reverse: bool,
    unroll: int,
) -> Results:
    # The operands are the constants, the carry, and `xs`, which have one more axis.
    pairs = zip(operands, jaxpr.in_avals, strict=True)
    num_fixed = sum(x.ndim == aval.ndim for x, aval in pairs)  # pyright: ignore[reportAttributeAccessIssue]
    consts, xs = operands[: num_fixed - num_carry], operands[num_fixed:]
    init = operands[num_fixed - num_carry : num_fixed]
    per_step = count_encounters(jaxpr.eqns, visitor.request)

    def step(carry: Sequence[Array], row: Results) -> tuple[Sequence[Array], Results]:
        x, step_inputs = row
        results, outputs = evaluate(jaxpr, visitor, step_inputs, [*consts, *carry, *x])
        return results[:num_carry], (results[num_carry:], outputs)

    def in_order(array: Array) -> Array:
        """Encounters are in the order of execution, and a reversed scan starts last."""
        return array[::-1] if reverse else array

    by_step = ArraysByKey(
        (key, [in_order(a.reshape(length, per_step[key], *a.shape[1:])) for a in rows])
        for key, rows in inputs.items()
    )
    carry, (ys, outputs) = jax.lax.scan(
        step, init, (xs, by_step), length, reverse, unroll
    )
    return [*carry, *ys], jax.tree.map(
        lambda array: jax.lax.collapse(in_order(array), 0, 2), outputs
    )


class MarkedProgram:
    """A call that has been traced with marks, and the checkpoints that it will meet.

    Attributes:
        infos: For each key, the structure and shapes of its values, with `vmap` axes.
        avals: For each key, JAX's types of those arrays, which hold their shardings.
        counts: For each key, how often it is met.
    """

    def __init__(self, call: functools.partial[PyTree], request: Request) -> None:
        self._request = request
        self._jaxpr, self._result = _trace_with_marks(call, request)
        self.infos: dict[Hashable, CheckpointInfo] = {}
        self.avals: dict[Hashable, list[jax.core.ShapedArray]] = {}
        for equation, _, construct in find_marks(self._jaxpr.eqns, request):
            if construct:
                raise out_of_reach(
                    request.tool, equation.params["action"].info.key, construct
                )
            self._add(equation)
        self.counts = count_encounters(self._jaxpr.eqns, request)
        if missing := (request.keys or set()) - self.counts.keys():
            raise _never_met(missing, call, request)

    def _add(self, equation: JaxprEqn) -> None:
        avals = [var.aval.update(weak_type=False) for var in equation.outvars]
        info = equation.params["action"].info
        info = dataclasses.replace(info, types=list(map(abstract, avals)))
        first = self.infos.setdefault(info.key, info)
        self.avals.setdefault(info.key, avals)
        if (first.skeleton, first.types) == (info.skeleton, info.types):
            return
        if difference := first.skeleton.inspect(
            first.types,
            lambda a: info.skeleton.inspect(info.types, lambda b: diff(a, b)),
        ):
            raise ValueError(
                f"{self._request.tool}: the values of checkpoint {info.key!r} differ "
                f"in form (first vs later, with any vmap axes): {difference[0]}. Give "
                "each form its own key."
            )

    def run(
        self, visit: Visit, inputs: ArraysByKey, data: PyTree = None
    ) -> tuple[PyTree, ArraysByKey]:
        """Give the call's result, and the outputs of `visit`."""
        visitor = Visitor(self._request, visit, data)
        results, outputs = evaluate(self._jaxpr, visitor, inputs, ())
        return self._result.fill(list(map(_as_jax, results))), outputs

    def zeros(self) -> ArraysByKey:
        """Zeros for every encounter. They are bools for an array with no gradient."""
        return ArraysByKey(
            (key, [_zeros(self.counts[key], aval) for aval in avals])
            for key, avals in self.avals.items()
        )

    def as_trees(self, rows: ArraysByKey) -> dict[Hashable, PyTree]:
        return {key: info.skeleton.fill(rows[key]) for key, info in self.infos.items()}


def _as_jax(array: Array) -> Array:
    """Convert a constant of a jaxpr, whose class is not `jax.Array`."""
    return array if array.dtype == jax.dtypes.float0 else jnp.asarray(array)


def _zeros(count: int, aval: jax.core.ShapedArray) -> Array:
    if jnp.issubdtype(aval.dtype, jnp.inexact):
        # JAX's type holds the sharding, which the gradient takes on.
        return ad.zeros_like_aval(unmapped_aval(count, 0, aval))
    return jnp.zeros((count, *aval.shape), bool)


def _trace_with_marks(
    call: functools.partial[PyTree], request: Request
) -> tuple[Jaxpr, Skeleton]:
    skeletons = []

    def on_arrays() -> Sequence[Array]:
        arrays, skeleton = partition(call())
        refuse_tracer_text(skeleton.metadata, skeleton.treedef)
        skeletons.append(skeleton)
        return arrays

    functools.update_wrapper(on_arrays, call.func, updated=())  # JAX's errors name it
    try:
        with checkpoint_mode(checkpoint_mode.value.with_request(request)):
            # JAX 0.10 has a second class for a program with its constants.
            return cast(Jaxpr, jax.make_jaxpr(on_arrays)()), skeletons.pop()
    except jax.errors.JAXTypeError as error:
        error.add_note(
            f"trace.{request.tool} traces its function, as jit does. For code that "
            "needs concrete values, use the blocks trace.collect and trace.inject."
        )
        raise
    except Exception as error:
        construct = refused_by(error)
        if construct not in ("cond", "while_loop"):
            raise
        raise in_batched_control_flow(request.tool, request.keys, construct) from error


def _never_met(
    missing: Iterable[Hashable], call: functools.partial[PyTree], request: Request
) -> ValueError:
    # Checkpoints that were not asked for left no mark, so it takes another trace. The
    # mode is a new one, which makes JAX trace every jitted function again too.
    met: dict[Hashable, set[Hashable]] = defaultdict(set)
    mode = Mode(on_checkpoint=lambda key, collection: met[collection].add(key))
    with checkpoint_mode(mode):
        jax.eval_shape(lambda: partition(call())[0])

    def in_collection(name: Hashable) -> str:
        return "" if name is None else f" in collection={name!r}"

    groups = [listed(keys) + in_collection(name) for name, keys in met.items()]
    where = in_collection(request.collection)
    return ValueError(
        f"{request.tool}: no checkpoint{where} has the key {listed(missing)}. "
        f"The function met {'; '.join(groups) or 'no checkpoint'}. A program that "
        "was traced before the call, as by eqx.filter_closure_convert, has none in it."
    )
