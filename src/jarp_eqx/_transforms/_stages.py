"""Ahead-of-time compilation: what `filter_jit(fn).lower(...)` gives."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jaxtyping import PyTree

from jarp_eqx._transforms._equinox_jit import EquinoxJit
from jarp_eqx._transforms._program import Call, Program, in_progress
from jarp_eqx._transforms._retrace import Outline, changes, outline
from jarp_eqx.tree._skeleton import split

MakeCall = Callable[[tuple[object, ...], dict[str, object]], Call]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _Stage:
    """One of Equinox's stages, and what is needed to check a later call against it."""

    _stage: Any
    _jit: EquinoxJit
    _make_call: MakeCall
    _key: Hashable
    _metadata: object  # the key holds while these live
    _outline: Outline


class Compiled(_Stage):
    """A compiled function, for the shapes and metadata that it was lowered with."""

    @property
    def compiled(self) -> jax.stages.Compiled:
        return self._stage.compiled

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        call = self._make_call(args, kwargs)
        arrays, skeleton = split(call)
        if skeleton.key() != self._key:
            found = changes(self._outline, outline(call)) or ["other metadata"]
            raise TypeError(
                f"This function was compiled for other arguments: {found[0]}. "
                "Lower and compile it again."
            )
        results, result = self._stage(*self._jit.regroup(arrays))
        return result.fill(results, skeleton.metadata)


class Lowered(_Stage):
    """A traced function that is not compiled yet."""

    @property
    def lowered(self) -> jax.stages.Lowered:
        return self._stage.lowered

    def as_text(self) -> str:
        return self._stage.as_text()

    def compile(
        self, compiler_options: dict[str, str | bool] | None = None
    ) -> Compiled:
        stage = self._stage.compile(compiler_options)
        return Compiled(**vars(self) | {"_stage": stage})


def lower(program: Program, call: Call, make_call: MakeCall) -> Lowered:
    arrays, skeleton = split(call)
    jit: EquinoxJit = program.compiled
    token = in_progress.set((program, skeleton.metadata))
    try:
        stage = jit.jitted.lower(*jit.regroup(arrays))
    finally:
        in_progress.reset(token)
    return Lowered(
        stage, jit, make_call, skeleton.key(), skeleton.metadata, outline(call)
    )
