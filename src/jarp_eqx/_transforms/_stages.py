"""Ahead-of-time compilation: what `filter_jit(fn).lower(...)` gives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jarp_eqx._transforms._equinox_jit import JitProgram
from jarp_eqx._transforms._signature import by_name
from jarp_eqx.tree._diff import first_difference
from jarp_eqx.tree._skeleton import Skeleton, same_nodes

SplitCall = Callable[[tuple[Any, ...], dict[str, Any]], tuple[list[Any], Skeleton]]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _Stage:
    _equinox: Any
    _program: JitProgram
    _skeleton: Skeleton
    _split_call: SplitCall


class Compiled(_Stage):
    """A compiled function, for the shapes and metadata that it was lowered with."""

    @property
    def compiled(self) -> jax.stages.Compiled:
        return self._equinox.compiled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays, skeleton = self._split_call(args, kwargs)
        expected = self._skeleton
        if not (
            same_nodes(skeleton.treedef, expected.treedef)
            and skeleton.key() == expected.key()
        ):
            hole = [jax.ShapeDtypeStruct((), "float32")]
            sides = (
                by_name(*side.fill(hole * sum(side.roles.is_array)))
                for side in (expected, skeleton)
            )
            raise TypeError(
                "This function was compiled for other arguments: "
                f"{first_difference(*sides)}. Lower and compile it again."
            )
        results, result_skeleton = self._equinox(*self._program.regroup(arrays))
        return result_skeleton.fill(results)


class Lowered(_Stage):
    """A traced function that is not compiled yet."""

    @property
    def lowered(self) -> jax.stages.Lowered:
        return self._equinox.lowered

    def as_text(self) -> str:
        return self._equinox.as_text()

    def compile(self, compiler_options: dict[str, Any] | None = None) -> Compiled:
        compiled = self._equinox.compile(compiler_options)
        return Compiled(compiled, self._program, self._skeleton, self._split_call)
