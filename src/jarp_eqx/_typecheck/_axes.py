"""The axis names that several values share, and the error when a value does not fit."""

import bisect
import contextlib
import functools
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import jax
import jaxtyping

from jarp_eqx._internals import array_refusal
from jarp_eqx._text import described
from jarp_eqx._typecheck._annotations import Hint

_T = TypeVar("_T")


class Mismatch(NamedTuple):
    """The part of a value that does not fit its annotation.

    Checks return one and do not raise, since a union or a batch may try again.
    """

    path: str
    hint: Hint
    value: object
    reason: str = ""
    fix: str = "Pass a value that fits, or correct the annotation."
    is_array: bool = False  # whether an array was both expected and given

    def error(self, prefix: str = "") -> jaxtyping.TypeCheckError:
        reason, fix = _namesake(self.hint, self.value) or (self.reason, self.fix)
        return jaxtyping.TypeCheckError(
            f"{prefix}{self.path}: expected {hint_text(self.hint)}, "
            f"got {described(self.value)}{reason and f'; {reason}'}. {fix}"
        )


def hint_text(hint: Hint) -> str:
    """An annotation as its author would write it."""
    text = hint.__name__ if isinstance(hint, type) else str(hint)
    text = re.sub(r"\b(jaxlib\.\w+|jaxtyping|typing|__main__)\.", "", text)
    text = re.sub(r"[\w.]+(\.<locals>[\w.]*)*\.<locals>\.", "", text)
    return re.sub(r"Annotated\[(?:\w+\.)*(\w+), leading axes ", r"Batch[\1, ", text)


def _namesake(hint: Hint, value: object) -> tuple[str, str] | None:
    """The reason and the fix, if the error would read "expected A, got A"."""
    for expected in (hint, typing.get_origin(hint), *typing.get_args(hint)):
        if not isinstance(expected, type) or expected in type(value).__mro__:
            continue
        for actual in type(value).__mro__:
            if actual.__name__ != expected.__name__:
                continue
            wanted, given = (
                f"{c.__module__}.{c.__qualname__}" for c in (expected, actual)
            )
            if wanted != given:
                return f"that is {given}, not {wanted}", f"Pass a {wanted}."
            return (
                f"the class {actual.__name__} was defined again, and the annotation "
                "and the value come from different definitions",
                "Run the code that has the annotation again, and make the value anew.",
            )
    return None


# A compiled annotation: it takes a value, its path, and the axes known so far.
Walk: TypeAlias = Callable[[Any, str, "Axes"], Mismatch | None]


class ShapeAndDtype(NamedTuple):
    """What jaxtyping reads of an array. Unlike a tracer, it can be kept."""

    shape: tuple[int, ...]
    dtype: Any


def any_array(axes: str) -> Hint:
    """The annotation of anything that has these axes, a `ShapeAndDtype` included."""
    return cast(Hint, jaxtyping.Shaped)[Any, axes]


@functools.cache
def _names_only(axes: str) -> Hint:
    """Blank the axes like "n+1" and "{k}", which bind no name and need variables."""
    return any_array(re.sub(r"\S*[^\s\w#*=.]\S*", "_", axes))


@functools.cache
def _scope_with(names: tuple[str, ...]) -> Callable[..., Any]:
    """jaxtyping looks up an axis "{k}" among the arguments of a `jaxtyped` function."""

    def run(job: Callable[[], _T], /, **_: object) -> _T:
        return job()

    parameters = [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names]
    first = inspect.Parameter("_jarp_job", inspect.Parameter.POSITIONAL_ONLY)
    run.__signature__ = inspect.Signature([first, *parameters])  # pyright: ignore[reportFunctionMemberAccess]
    # With no typechecker at all, jaxtyping adds a note with treedefs to every error.
    return jaxtyping.jaxtyped(typechecker=lambda fn: fn)(run)


class Axes:
    """One set of axis names, kept as the arrays that have passed in it.

    jaxtyping holds the sizes in a scope that cannot be read, copied or left for a
    while. Showing it the same arrays again rebuilds that scope. So we can try an
    alternative, wait for a coroutine, share a module's names, and say who set one.
    """

    __slots__ = ("passed", "variables")

    def __init__(self, variables: Mapping[str, object] | None = None) -> None:
        self.variables = variables  # what an axis "{k}" reads
        self.passed: dict[tuple[Hint, ShapeAndDtype], str] = {}  # the path of each

    def run(self, job: Callable[[], _T]) -> _T:
        """Call `job` in a new jaxtyping scope that knows the names bound so far."""

        def resume() -> _T:
            for hint, shape in self.passed:
                isinstance(shape, _names_only(hint.dim_str))
            return job()

        if self.variables:
            return _scope_with(tuple(self.variables))(resume, **self.variables)
        with cast(Any, jaxtyping.jaxtyped)("context"):
            return resume()

    def check(self, items: Iterable[tuple[Walk, object, str]]) -> Mismatch | None:
        """Check values, each with its walk and its path. Call this inside `run`."""
        waiting = []
        for walk, value, path in items:
            try:
                if mismatch := walk(value, path, self):
                    return mismatch
            except jaxtyping.AnnotationError:  # "n+1" stands before the "n" it needs
                waiting.append((walk, value, path))
        for walk, value, path in waiting:
            with contextlib.suppress(jaxtyping.AnnotationError):
                if mismatch := walk(value, path, self):
                    return mismatch
        return None

    def match(self, hint: Hint, array: Any, path: str) -> str:
        """Bind the axes of one array, or say why it does not fit."""
        if reason := self._refusal(hint, array):
            return reason
        if hint.dim_str and hasattr(array, "shape"):
            self.passed.setdefault(
                (hint, ShapeAndDtype(tuple(array.shape), array.dtype)), path
            )
        return ""

    def _refusal(self, hint: Hint, array: object) -> str:
        reason = array_refusal(hint, array)
        if "existing value" in reason and (setter := self._setter(hint, array)):
            return f"{reason}, set by {setter}"
        return reason.partition(", not any of")[0]  # a list of ten dtypes

    def _setter(self, hint: Hint, array: object) -> str | None:
        """The path of the array after which this one no longer fits."""
        passed = list(self.passed.items())

        def clashes(hint: Hint, count: int) -> bool:
            axes = self._with(dict(passed[:count]))
            with contextlib.suppress(jaxtyping.AnnotationError):
                return not axes.run(lambda: isinstance(array, hint))
            return False

        for part in (_names_only(hint.dim_str), hint):  # first "n", and then "n+1"
            key = functools.partial(clashes, part)
            count = bisect.bisect_left(range(len(passed) + 1), True, key=key)
            if count <= len(passed):
                return passed[count - 1][1] if count else None
        return None

    def _with(self, passed: Mapping[tuple[Hint, ShapeAndDtype], str]) -> "Axes":
        axes = Axes(self.variables)
        axes.passed.update(passed)
        return axes

    def attempt(self, walk: Walk, value: object, path: str) -> "Mismatch | Axes":
        """Run a walk on a copy, and return that if it passes, for `adopt`."""
        copy = self._with(self.passed)
        return copy.run(lambda: walk(value, path, copy)) or copy

    def adopt(self, other: "Axes") -> Mismatch | None:
        """Bind here the names that `other` has bound. Call this inside `run`."""
        for (hint, shape), path in other.passed.items():
            if (hint, shape) in self.passed:
                continue
            if reason := self._refusal(_names_only(hint.dim_str), shape):
                value = jax.ShapeDtypeStruct(*shape)
                return Mismatch(path, hint, value, reason, is_array=True)
            self.passed[hint, shape] = path
        return None
