"""See each primitive call in a block, for `memoize` and for `inject` inside a trace.

This uses JAX's less stable interfaces.
"""

import contextlib
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, set_current_trace
from jax.extend.linear_util import WrappedFun
from jaxtyping import Array, PyTree

from jarp_eqx._internals import current_trace
from jarp_eqx._partition._arrays import stack_arrays
from jarp_eqx.trace._contexts import Params, Request, checkpoint_mode
from jarp_eqx.trace._errors import out_of_reach
from jarp_eqx.trace._evaluator import (
    ArraysByKey,
    Visitor,
    evaluate_equation,
    inner_equations,
    is_mark,
    run_count,
)
from jarp_eqx.trace._host import Injector
from jarp_eqx.trace._jax_internals import copy_trace_settings, trace_methods
from jarp_eqx.trace._values import Mark

# Takes a primitive, its operands and its parameters, and returns its results.
Handler = Callable[["Interpreter", Primitive, Sequence[Array], Params], PyTree[Array]]
# Gives the context for a call that JAX does not make through a primitive, so that the
# handler never sees it, such as a call of a function with a custom derivative.
AroundHidden = Callable[[str], contextlib.AbstractContextManager[object]]


class Interpreter(jax.core.Trace):
    """A trace with no tracers of its own, which hands each primitive to a handler.

    A `with` block has no function to pass to `make_jaxpr`, so it needs such a trace.
    """

    def __init__(self, handler: Handler, around_hidden: AroundHidden) -> None:
        super().__init__()
        self.parent_trace = current_trace()
        copy_trace_settings(self, self.parent_trace)
        self._handler, self.around_hidden = handler, around_hidden

    def __getattr__(self, name: str) -> object:
        return getattr(self.parent_trace, name)

    def forward(
        self, primitive: Primitive, operands: Sequence[Array], params: Params
    ) -> PyTree[Array]:
        avals = list(map(jax.typeof, operands))
        return primitive.bind_with_trace(self.parent_trace, operands, avals, params)

    def process_primitive(
        self, primitive: Primitive, tracers: Sequence[Array], params: Params, /
    ) -> PyTree[Array]:
        return self._handler(self, primitive, tracers, params)

    def process_call(
        self, _: Primitive, fun: WrappedFun, tracers: Sequence[Array], params: Params, /
    ) -> Sequence[Array]:
        with set_current_trace(self):  # a plain call, as JAX 0.10 makes them
            return fun.call_wrapped(*tracers)


def _forwarder(name: str, construct: str) -> Callable[..., object]:
    def forward(self: Interpreter, *args: object, **kwargs: object) -> object:
        with self.around_hidden(construct):
            return getattr(self.parent_trace, name)(*args, **kwargs)

    return forward


# Which other methods a trace has differs between versions of JAX.
for _name, _construct in trace_methods().items():
    if _name not in vars(Interpreter):
        setattr(Interpreter, _name, _forwarder(_name, _construct))


@contextlib.contextmanager
def interpreting(
    handler: Handler, around_hidden: AroundHidden = contextlib.nullcontext
) -> Iterator[None]:
    with set_current_trace(Interpreter(handler, around_hidden)):
        yield


# For each mark that gets values, its answers: whether it is replaced, and by what.
_Answers = OrderedDict[Mark, list[Array]]


def _encounters(
    primitive: Primitive, params: Params, request: Request, construct: str = ""
) -> list[tuple[Mark, str]]:
    """Each run of a mark in order, with the construct that hides it if any."""
    name, equations = inner_equations(primitive, params)
    if is_mark(primitive, params, request):
        return [(params["action"], construct)]
    if (times := run_count(primitive, params)) is None:
        times, construct = 1, construct or name
    one_run = []
    for equation in equations:
        one_run += _encounters(equation.primitive, equation.params, request, construct)
    return one_run * times


def _next_answer(injector: Injector, mark: Mark) -> list[Array]:
    """Take a value for each element of a mark's batch, for as long as there are any."""
    size = math.prod(mark.batch)
    taken = (injector.next_for(mark.info) for _ in range(size))
    given = [values for values in taken if values is not None]
    if not given:
        return []
    replaced = jnp.arange(size).reshape(mark.batch) < len(given)
    values = [jnp.resize(x, mark.batch + x.shape[1:]) for x in _stack_rows(given)]
    return [replaced, *values]


def _stack_rows(rows: list[list[Array]]) -> list[Array]:
    return list(map(stack_arrays, zip(*rows, strict=True)))


def _plan_answers(
    injector: Injector, encounters: list[tuple[Mark, str]]
) -> tuple[_Answers, ArraysByKey]:
    """Take the next values of an `inject` block for these encounters.

    Returns:
        The stacked answers of each mark, and for each key the row of those answers
            that each encounter gets. The row is -1 once the values have run out.
    """
    answers: dict[Mark, list[list[Array]]] = defaultdict(list)
    picks: dict[Hashable, list[int]] = defaultdict(list)
    for mark, construct in encounters:
        key = mark.info.key
        if construct:
            if injector.has_more(key):
                raise out_of_reach("inject", key, construct)
        elif answer := _next_answer(injector, mark):
            picks[key].append(len(answers[mark]))
            answers[mark].append(answer)
        else:
            picks[key].append(-1)
    return (
        _Answers((mark, _stack_rows(rows)) for mark, rows in answers.items()),
        ArraysByKey((key, [jnp.asarray(np.array(row))]) for key, row in picks.items()),
    )


def _look_up_answer(
    answers: _Answers, mark: Mark, arrays: Sequence[Array], row: Sequence[Array]
) -> tuple[Sequence[Array], Sequence[Array]]:
    if mark not in answers:
        return arrays, ()
    (pick,) = row
    replaced, *values = (column[pick] for column in answers[mark])
    return [replaced & (pick >= 0), *values], ()


@contextlib.contextmanager
def injecting_into_program(injector: Injector) -> Iterator[None]:
    """Hand the evaluator each primitive of the block that has a mark in it."""
    outer, request = checkpoint_mode.value, injector.request

    def handle(
        trace: Interpreter,
        primitive: Primitive,
        operands: Sequence[Array],
        params: Params,
    ) -> PyTree[Array]:
        with set_current_trace(trace.parent_trace):
            encounters = _encounters(primitive, params, request)
            answers, picks = _plan_answers(injector, encounters)
            if picks:
                visitor = Visitor(request, _look_up_answer, answers)
                return evaluate_equation(primitive, params, visitor, picks, operands)[0]
        return trace.forward(primitive, operands, params)

    def hidden_in(construct: str) -> contextlib.AbstractContextManager[object]:
        # Make `checkpoint` raise for the keys that still have values. Changing the mode
        # makes JAX trace a jitted function again, so its checkpoints raise too.
        unfinished = frozenset(filter(injector.has_more, request.keys or ()))
        hidden = request._replace(keys=unfinished, hidden_in=construct)
        mode = checkpoint_mode.value
        requests = tuple(hidden if r == request else r for r in mode.requests)
        return checkpoint_mode(mode._replace(requests=requests))

    with (
        checkpoint_mode(outer._replace(in_block=True).with_request(request)),
        interpreting(handle, hidden_in),
    ):
        yield
