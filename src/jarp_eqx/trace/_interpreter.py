"""See each primitive call in a block. This uses JAX's less stable interfaces."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.core
from jax.extend.core import Primitive, set_current_trace
from jax.extend.linear_util import WrappedFun
from jaxtyping import Array, PyTree

from jarp_eqx._core._contexts import Params
from jarp_eqx._internals import current_trace

# Takes a primitive, its operands and its parameters; may bind it, or anything else.
Handler = Callable[["Interpreter", Primitive, Sequence[Array], Params], PyTree[Array]]
# Wraps each call that goes past the handler, such as a function with a custom rule.
Unseen = Callable[[str], contextlib.AbstractContextManager[object]]


class Interpreter(jax.core.Trace):
    """A trace with no tracers of its own, which hands each primitive to a handler.

    A `with` block has no function to trace, so this is its one way to see what runs.
    """

    def __init__(self, handler: Handler, unseen: Unseen) -> None:
        super().__init__()
        self.parent_trace = current_trace()
        self.requires_low = self.parent_trace.requires_low
        self._handler, self.unseen = handler, unseen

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


def _forwarder(name: str) -> Callable[..., object]:
    def forward(self: Interpreter, *args: object, **kwargs: object) -> object:
        with self.unseen(name.removeprefix("process_")):
            return getattr(self.parent_trace, name)(*args, **kwargs)

    return forward


# Which other methods a trace has differs between versions of JAX.
for _name in vars(jax.core.Trace):
    if _name.startswith(("process_", "stage_", "cur_")) and _name not in vars(
        Interpreter
    ):
        setattr(Interpreter, _name, _forwarder(_name))


@contextlib.contextmanager
def interpreting(
    handler: Handler, unseen: Unseen = contextlib.nullcontext
) -> Iterator[None]:
    with set_current_trace(Interpreter(handler, unseen)):
        yield
