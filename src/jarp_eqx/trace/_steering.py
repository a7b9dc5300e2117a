"""The blocks that steer a trace: `fold`, `memoize`, `tag` and `override`."""

import contextlib
import dataclasses
import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params, primitives
from jaxtyping import Array, PyTree

from jarp_eqx._internals import is_tracing
from jarp_eqx._partition._arrays import is_deleted, is_numeric
from jarp_eqx._partition._metadata import fingerprint, is_hashable, is_trackable
from jarp_eqx._partition._skeleton import anchors, split
from jarp_eqx._text import array_type, described, short
from jarp_eqx.trace._blocks import block
from jarp_eqx.trace._composite import Override, check_name
from jarp_eqx.trace._contexts import Mode, Overrides, Params, checkpoint_mode, overrides
from jarp_eqx.trace._jax_internals import custom_rule_depth, donates, scope_names


@block
def fold() -> Iterator[None]:
    """Evaluate the block at trace time, so that its results can steer Python code.

    Outside tracing it does nothing.

    Raises:
        jax.errors.JAXTypeError: If the block computes with a traced value.

    Examples:
        >>> @jax.jit
        ... def head(x):
        ...     with jarp.trace.fold():
        ...         count = int(jnp.sqrt(4.0))
        ...     return x[:count]
        >>> head(jnp.arange(5))
        Array([0, 1], dtype=int32)
    """
    if not is_tracing():
        yield
        return
    mode = checkpoint_mode.value
    if mode != Mode():  # a new mode makes the checkpoints of jitted functions raise too
        mode = mode._replace(in_fold=True)
    try:
        with jax.core.eval_context(), checkpoint_mode(mode):
            yield
    except jax.errors.UnexpectedTracerError as error:  # JAX takes it for a leak
        raise jax.errors.JAXTypeError(
            "A traced value was used inside jarp.trace.fold(), which evaluates at "
            "trace time and so needs concrete values. Move that computation out of "
            "the block, or pass the value as metadata."
        ) from error


@functools.cache
def _never_merged() -> set[Primitive]:
    """Primitives that declare no effect, yet give a new result at each call."""
    with jax.core.eval_context():
        empty = jax.make_jaxpr(lambda: jax.lax.empty((), bool))().eqns[0].primitive
    return {primitives.copy_p, primitives.rng_uniform_p, empty}


def _operand_key(operand: object) -> Hashable | None:
    if isinstance(operand, jax.Array | jax.core.Tracer):
        return id(operand)
    if isinstance(operand, np.ndarray | np.generic):  # it may be changed in place
        return jax.typeof(operand), operand.tobytes()
    if isinstance(operand, int | float | complex):
        return jax.typeof(operand), fingerprint(operand)
    return None


def _is_pure(primitive: Primitive, operands: Sequence[Array], params: Params) -> bool:
    if primitive in _never_merged() or donates(params):
        return False
    avals = list(map(jax.typeof, operands))
    try:
        results, effects = primitive.abstract_eval(*avals, **params)
    except Exception:  # binding it will report the error, if there is one
        return False
    avals += results if primitive.multiple_results else [results]
    # Each new `jax.Ref` is a separate buffer, so only calls on plain arrays are merged.
    return not effects and all(isinstance(a, jax.core.ShapedArray) for a in avals)


@block
def memoize() -> Iterator[None]:
    """Run or stage identical primitive calls on identical operands only once.

    The block does not look inside a jitted function or a loop, which counts as one
    call. To merge calls in there, put another block inside it. Effects, checkpoints,
    composites and functions with custom derivatives are never merged.

    Examples:
        >>> def f(x):
        ...     with jarp.trace.memoize():
        ...         return jnp.sin(x) + jnp.sin(x)
        >>> [str(equation.primitive) for equation in jax.make_jaxpr(f)(1.0).eqns]
        ['sin', 'add']
    """
    from jarp_eqx.trace._interpreter import Interpreter, interpreting

    # The keys contain id()s, so keep the operands alive beside the results.
    memo: dict[Hashable, tuple[PyTree[Array], Sequence[Array]]] = {}

    def handle(
        trace: Interpreter,
        primitive: Primitive,
        operands: Sequence[Array],
        params: Params,
    ) -> PyTree[Array]:
        keys = tuple(map(_operand_key, operands))
        device = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
        key = primitive, keys, fingerprint(params), device
        if key in memo:
            result, _ = memo[key]
            if not any(map(is_deleted, jax.tree.leaves(result))):
                return list(result) if primitive.multiple_results else result
        result = trace.forward(primitive, operands, params)
        if None not in keys and _is_pure(primitive, operands, params):
            kept = tuple(result) if primitive.multiple_results else result
            memo[key] = kept, operands
        return result

    try:
        with interpreting(handle):
            yield
    finally:
        memo.clear()


class _ScopeName(str):
    """A name for JAX's name stack that carries its tag, and so needs no registry."""

    tag: Hashable


@block
def tag(*tags: Hashable) -> Iterator[None]:
    """Tag the equations that are built inside the block.

    An equation gets the tags of every block around it. Each tag also shows as a scope
    in JAX's profiler.

    Examples:
        >>> def f(x):
        ...     with jarp.trace.tag("wave"):
        ...         y = jnp.sin(x)
        ...     return -y
        >>> for equation, tags in jarp.trace.tagged(jax.make_jaxpr(f)(1.0)):
        ...     print(equation.primitive, set(tags))
        sin {'wave'}
        neg set()
    """
    with contextlib.ExitStack() as scopes:
        for value in tags:
            if not is_hashable(value):
                raise TypeError(f"A tag must be hashable, got {described(value)}.")
            text = value if isinstance(value, str) else short(value)
            name = _ScopeName(re.sub(r"[^\w.\-]+", "_", text) or "_")
            name.tag = value
            scopes.enter_context(jax.named_scope(name))
        yield


def _tagged(
    jaxpr: Jaxpr, outer: frozenset[Hashable]
) -> Iterator[tuple[JaxprEqn, frozenset[Hashable]]]:
    for equation in jaxpr.eqns:
        names = scope_names(equation)
        tags = outer.union(name.tag for name in names if isinstance(name, _ScopeName))
        yield equation, tags
        for inner in jaxprs_in_params(equation.params):
            yield from _tagged(inner, tags)


def tagged(jaxpr: Jaxpr) -> Iterator[tuple[JaxprEqn, frozenset[Hashable]]]:
    """Yield each equation of a jaxpr with its [`tag`][jarp_eqx.trace.tag]s.

    This includes the equations inside jitted functions, loops and branches.

    Examples:
        >>> [tags for _, tags in jarp.trace.tagged(jax.make_jaxpr(jnp.sin)(1.0))]
        [frozenset()]
    """
    if not hasattr(jaxpr, "eqns"):
        raise TypeError(
            "tagged takes the result of jax.make_jaxpr(f)(x), or the first result of "
            f"filter_make_jaxpr(f)(x); got {described(jaxpr)}."
        )
    return _tagged(jaxpr, frozenset())


def _digest(array: jax.Array) -> Hashable:
    if isinstance(array, jax.core.Tracer) or not is_numeric(array.dtype):
        return object()  # equal to nothing else
    return array_type(array), hashlib.sha256(np.asarray(array).tobytes()).digest()


@dataclasses.dataclass(frozen=True)
class _Token:
    """Equal for the same replacement, so that JAX reuses what it compiled for it."""

    key: Hashable
    # The arrays of a module are built into the programs, so their contents count.
    digests: tuple[Hashable, ...]
    # `key` contains id()s, which a new object may take over. A dead reference is equal
    # to no other, so such a token does not match.
    anchors: tuple[weakref.ref[object], ...] = dataclasses.field(hash=False)


def _token(fn: Callable[..., object]) -> Hashable:
    arrays, skeleton = split(fn)
    if not is_trackable(skeleton.metadata):
        return object()  # a change to it could not be noticed
    references = [weakref.ref(a) for leaf in skeleton.metadata for a in anchors(leaf)]
    return _Token(skeleton.key(), tuple(map(_digest, arrays)), tuple(references))


@block
def override(name: str, fn: Callable[..., Any]) -> Iterator[None]:
    """Run `fn` in place of the [`composite`][jarp_eqx.composite] called `name`.

    This reaches functions that are already compiled. `fn` may call the composite, and
    then gets the implementation from before the block.

    Raises:
        RuntimeError: If the block is inside a traced function, and the composite is
            called inside a function with a custom derivative.

    Examples:
        >>> square = jarp.composite(jnp.square, name="demo.square")
        >>> f = jax.jit(lambda x: square(x) + 1)
        >>> with jarp.trace.override("demo.square", lambda x: -square(x)):
        ...     print(f(3))
        -8
        >>> print(f(3))
        10
    """
    check_name(name)
    if not callable(fn):
        raise TypeError(f"override takes a function, got {described(fn)}.")
    depth = custom_rule_depth() if is_tracing() else None
    replacement = Override(name, _token(fn), fn, depth)
    try:
        with overrides(Overrides((*overrides.value, replacement))):
            yield
    finally:
        replacement.fn = None  # JAX's caches keep the replacement as part of a key
