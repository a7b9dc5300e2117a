"""The contexts that trace tools put JAX in."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.core

from jarp_eqx._classes._derived import watchers
from jarp_eqx.trace._jax_internals import is_in_backward_pass

# The parameters of a primitive, each of a type that only the primitive knows.
Params = dict[str, Any]

Tool = Literal["inject", "patch", "grad", "capture"]


def is_in(collection: Hashable, chosen: Hashable) -> bool:
    """Whether a checkpoint's collection is the chosen one. `...` chooses them all."""
    return chosen is ... or chosen == collection


class Request(NamedTuple):
    """Asks the checkpoints that a tool acts on to leave marks in the traced program.

    A mark is an equation that does nothing. The tool later finds its marks in the
    jaxpr, and puts its own work in their place.
    """

    tool: Tool
    collection: Hashable
    keys: frozenset[Hashable] | None  # `None` for every key
    depth: int  # tells apart nested tools that ask for the same
    hidden_in: str | None = None  # a construct that the tool cannot look into

    @classmethod
    def new(
        cls, tool: Tool, collection: Hashable, keys: Iterable[Hashable] | None
    ) -> "Request":
        depth = len(checkpoint_mode.value.requests)
        return cls(tool, collection, None if keys is None else frozenset(keys), depth)

    def wants(self, key: Hashable, collection: Hashable) -> bool:
        has_key = self.keys is None or key in self.keys
        return has_key and is_in(collection, self.collection)


class Mode(NamedTuple):
    """The active tools, as far as they change what a checkpoint is traced to.

    This is part of JAX's cache keys. It leaves out the keys and values of the blocks
    that call the host, so that later blocks reuse the compiled programs.
    """

    slot: int | None = None  # the index of this thread's open blocks in `_host._slots`
    injects: bool = False  # whether one of those blocks is an `inject`
    collects: bool = False  # whether one of them is a `collect`
    requests: tuple[Request, ...] = ()  # outermost first
    in_fold: bool = False  # whether a `fold` has been opened inside these tools
    # Called with each checkpoint's key and collection, so that an error can list them.
    on_checkpoint: Callable[[Hashable, Hashable], None] | None = None
    in_block: bool = False  # whether a `collect` or an `inject` is open, traced or not

    def __hash__(self) -> int:
        """In a block, make a backward pass trace again what a forward pass has traced.

        A jitted function that JAX finds in its cache runs none of our code, so its
        checkpoints could not refuse a backward pass. JAX opens no context for that
        pass. But it hashes the contexts at each look-up, and keeps each entry's hash.
        """
        return hash((*self, self.in_block and is_in_backward_pass()))

    def with_request(self, request: Request) -> "Mode":
        return self._replace(requests=(*self.requests, request))


class Overrides(tuple[Any, ...]):
    """The open `override` blocks, innermost last.

    Their hashes depend on where JAX asks, and Python 3.14 keeps that of a plain tuple.
    """

    def __hash__(self) -> int:
        return hash((*self,))


# JAX adds these contexts to its cache keys, which is how a tool reaches a function that
# was compiled before. They are made at import, because making a context invalidates
# every compiled function.
checkpoint_mode = jax.make_user_context(Mode())
overrides = jax.make_user_context(Overrides())

watchers.append(lambda: checkpoint_mode.value != Mode() or bool(overrides.value))
