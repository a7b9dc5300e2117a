"""The `with` blocks `collect` and `inject`, and the base of every block.

A block changes JAX's state for its thread, so the last to open must close first.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Generic, ParamSpec, TypeVar

from jaxtyping import PyTree

from jarp_eqx._internals import is_tracing
from jarp_eqx._text import described
from jarp_eqx.trace._checkpoint import require_hashable
from jarp_eqx.trace._errors import explaining_refusals
from jarp_eqx.trace._host import Collector, Injector, listening

_P = ParamSpec("_P")
_T = TypeVar("_T", covariant=True)


class _OpenBlocks(threading.local):
    """The blocks that this thread is inside, innermost last."""

    def __init__(self) -> None:
        self.blocks: list[Block[object]] = []


_open_blocks = _OpenBlocks()


class Block(Generic[_T]):
    """A context manager that is used once, and raises if it closes out of order."""

    def __init__(
        self, name: str, manager: contextlib.AbstractContextManager[_T]
    ) -> None:
        self._name, self._manager = name, manager
        self._entered = False

    def __enter__(self) -> _T:
        if self._entered:
            raise RuntimeError(f"A block is used once; call {self._name}(...) again.")
        self._entered = True
        value = self._manager.__enter__()
        _open_blocks.blocks.append(self)
        return value

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        blocks = _open_blocks.blocks
        if blocks and blocks[-1] is self:
            blocks.pop()._manager.__exit__(kind, exception, traceback)
            return
        error = RuntimeError(
            f"A {self._name} block was closed out of order, so it and the blocks "
            "opened after it have been ended. Blocks belong to a thread: do not "
            "`await` or `yield` inside one."
        )
        while self in blocks:
            blocks.pop()._manager.__exit__(RuntimeError, error, None)
        raise error


def block(generator: Callable[_P, Iterator[_T]]) -> Callable[_P, Block[_T]]:
    """Like `contextlib.contextmanager`, for blocks that must close in order."""
    manager = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def make(*args: _P.args, **kwargs: _P.kwargs) -> Block[_T]:
        return Block(generator.__name__, manager(*args, **kwargs))

    return make


@block
def collect(collection: Hashable = None) -> Iterator[dict[Hashable, list[PyTree]]]:
    """Record the checkpoints that run inside the block, in compiled code too.

    Args:
        collection: The collection to record, or `...` for all of them. This is not
            a key: the block records every key of the collection.

    Yields:
        A dict with a list of values for each key, in the order of execution. Arrays
            are recorded as NumPy arrays. The dict is complete when the block ends.

    Raises:
        ValueError: If nothing was recorded because `collection` is a key.
        RuntimeError: If the block is opened inside a traced function. Use
            [`capture`][jarp_eqx.trace.capture] there.

    Examples:
        >>> @jax.jit
        ... def f(x):
        ...     h = jarp.trace.checkpoint(x + 1, key="h")
        ...     return h * h
        >>> with jarp.trace.collect() as got:
        ...     print(f(2))
        9
        >>> got
        {'h': [array(3, dtype=int32)]}
    """
    require_hashable("collection", collection)
    if is_tracing():
        raise RuntimeError(
            "collect cannot be used inside a traced function, where no value exists "
            "yet. Put the block around the call of the jitted or transformed function, "
            "or use trace.capture."
        )
    collector = Collector(collection)
    try:
        with explaining_refusals(), listening(collector):
            yield collector.values
    finally:
        collector.flush()
    collector.require_a_collection()


@block
def inject(
    collection: Hashable = None, *, values: Mapping[Any, Sequence[PyTree]]
) -> Iterator[None]:
    """Replace the checkpoints that run inside the block, in compiled code too.

    No gradient flows back through a checkpoint that was replaced. If the block is
    inside a traced function, the new values become part of the program, so you can
    differentiate with respect to them.

    Args:
        collection: The collection to look in, or `...` for all of them.
        values: A list of new values for each key. The first time that the checkpoint
            runs it gets the first value, and so on. After the last value, it is left
            alone. Pass the dict from `collect` to replay a run.

    Raises:
        ValueError: If a value has the wrong shape or structure, or is never used.
            Unused values, and errors in compiled code, raise when the block ends.

    Examples:
        >>> f = jax.jit(lambda x: jarp.trace.checkpoint(x + 1, key="h") ** 2)
        >>> with jarp.trace.inject(values={"h": [5.0]}):
        ...     print(f(2.0), f(2.0))
        25.0 9.0
    """
    require_hashable("collection", collection)
    if not isinstance(values, Mapping):
        raise TypeError(f"`values` must map keys to lists, got {described(values)}.")
    for key, items in values.items():
        if not isinstance(items, list | tuple):
            raise TypeError(
                f"values[{key!r}] must be a list with a value for each encounter, got "
                f"{described(items)}. For one encounter, write [value]."
            )
    injector = Injector(collection, values)
    if is_tracing():
        from jarp_eqx.trace._interpreter import injecting_into_program

        active = injecting_into_program(injector)
    else:
        active = listening(injector)
    with explaining_refusals(), active:
        yield
    injector.raise_error()
    injector.require_all_used()
