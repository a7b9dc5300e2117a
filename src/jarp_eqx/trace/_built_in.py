"""`inject` inside a traced function, which builds its values into the program."""

import contextlib
import math
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, set_current_trace
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import stack_arrays
from jarp_eqx._core._contexts import Params, Watch, checkpoint_mode
from jarp_eqx.trace._evaluator import Job, Rows, apply, body, is_mark, runs
from jarp_eqx.trace._injector import Injector
from jarp_eqx.trace._interpreter import Interpreter, interpreting
from jarp_eqx.trace._site import Mark, out_of_reach

# For each mark that gets values, its answers: whether it is replaced, and by what.
_Answers = OrderedDict[Mark, list[Array]]


def _encounters(
    primitive: Primitive, params: Params, watch: Watch, place: str = ""
) -> list[tuple[Mark, str]]:
    """Each run of a mark in order, with the construct that hides it if any."""
    if is_mark(primitive, params, watch):
        return [(params["mark"], place)]
    if (times := runs(primitive, params)) is None:
        times, place = 1, place or primitive.name
    inner = (_encounters(e.primitive, e.params, watch, place) for e in body(params))
    return [encounter for found in inner for encounter in found] * times


def _answer(injector: Injector, mark: Mark) -> list[Array]:
    """Take a value for each element of a mark's batch, for as long as there are any."""
    size = math.prod(mark.batch)
    taken = (injector.next_for(mark.site) for _ in range(size))
    given = [values for values in taken if values is not None]
    if not given:
        return []
    replaced = jnp.arange(size).reshape(mark.batch) < len(given)
    return [replaced, *(jnp.resize(x, mark.batch + x.shape[1:]) for x in _stack(given))]


def _stack(rows: list[list[Array]]) -> list[Array]:
    return list(map(stack_arrays, zip(*rows, strict=True)))


def _plan(injector: Injector, found: list[tuple[Mark, str]]) -> tuple[_Answers, Rows]:
    """Give the answers, and for each encounter which one it gets: -1 for none."""
    answers: dict[Mark, list[list[Array]]] = defaultdict(list)
    picks: dict[Hashable, list[int]] = defaultdict(list)
    for mark, place in found:
        key = mark.site.key
        if place:
            if injector.has_more(key):
                raise out_of_reach(mark, place)
        elif answer := _answer(injector, mark):
            picks[key].append(len(answers[mark]))
            answers[mark].append(answer)
        else:
            picks[key].append(-1)
    return (
        _Answers((mark, _stack(rows)) for mark, rows in answers.items()),
        Rows((key, [jnp.asarray(np.array(row))]) for key, row in picks.items()),
    )


def _look_up(
    answers: _Answers, mark: Mark, arrays: Sequence[Array], row: Sequence[Array]
) -> tuple[Sequence[Array], Sequence[Array]]:
    if mark not in answers:
        return arrays, ()
    (pick,) = row
    replaced, *values = (column[pick] for column in answers[mark])
    return [replaced & (pick >= 0), *values], ()


@contextlib.contextmanager
def building_in(injector: Injector) -> Iterator[None]:
    """Hand the evaluator each primitive of the block that has a mark in it."""
    outer, watch = checkpoint_mode.value, injector.watch

    def handle(
        trace: Interpreter,
        primitive: Primitive,
        operands: Sequence[Array],
        params: Params,
    ) -> PyTree[Array]:
        with set_current_trace(trace.parent_trace):
            answers, picks = _plan(injector, _encounters(primitive, params, watch))
            if picks:
                job = Job(watch, _look_up, answers)
                return apply(primitive, params, job, picks, operands)[0]
        return trace.forward(primitive, operands, params)

    def hidden_in(place: str) -> contextlib.AbstractContextManager[object]:
        # It is part of the mode, so that functions which were traced before notice.
        left = frozenset(filter(injector.has_more, watch.keys or ()))
        hidden, mode = watch._replace(keys=left, hidden_in=place), checkpoint_mode.value
        watches = tuple(hidden if w == watch else w for w in mode.watches)
        return checkpoint_mode(mode._replace(watches=watches))

    with (
        checkpoint_mode(outer._replace(watches=(*outer.watches, watch))),
        interpreting(handle, hidden_in),
    ):
        yield
