"""See each primitive call in a block. This uses JAX's less stable interfaces."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import jax.extend.core

from jarp_eqx._tracing import current_trace

# Takes a primitive, its operands and its parameters; may bind it, or anything else.
Handler = Callable[["Interpreter", Any, Sequence[Any], dict[str, Any]], Any]
# Wraps each call that goes past the handler, such as a function with a custom rule.
Unseen = Callable[[str], contextlib.AbstractContextManager[Any]]


class Interpreter(jax.core.Trace):
    """A trace with no tracers of its own. `_tracing` knows it by this name."""

    def __init__(self, handler: Handler, unseen: Unseen) -> None:
        super().__init__()
        self.parent_trace = current_trace()
        self.requires_low = self.parent_trace.requires_low
        self._handler, self.unseen = handler, unseen

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)

    def forward(self, primitive: Any, operands: Sequence[Any], params: Any) -> Any:
        avals = list(map(jax.typeof, operands))
        return primitive.bind_with_trace(self.parent_trace, operands, avals, params)

    def process_primitive(self, primitive: Any, tracers: Any, params: Any, /) -> Any:
        return self._handler(self, primitive, tracers, params)


def _forwarder(name: str) -> Callable[..., Any]:
    def forward(self: Interpreter, *args: Any, **kwargs: Any) -> Any:
        with self.unseen(name.removeprefix("process_")):
            return getattr(self.parent_trace, name)(*args, **kwargs)

    return forward


# Which other methods a trace has differs between versions of JAX.
for _name in vars(jax.core.Trace):
    if (
        _name.startswith(("process_", "stage_", "cur_"))
        and _name != "process_primitive"
    ):
        setattr(Interpreter, _name, _forwarder(_name))


@contextlib.contextmanager
def interpreting(
    handler: Handler, unseen: Unseen = contextlib.nullcontext
) -> Iterator[None]:
    with jax.extend.core.set_current_trace(Interpreter(handler, unseen)):
        yield
