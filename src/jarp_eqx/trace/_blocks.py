"""Keep `with` blocks in order, since each one changes JAX's state for its thread."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Generic, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T", covariant=True)


class _Open(threading.local):
    """The blocks that this thread is inside, innermost last."""

    def __init__(self) -> None:
        self.blocks: list[Block[object]] = []


_open = _Open()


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
        _open.blocks.append(self)
        return value

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        blocks = _open.blocks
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
