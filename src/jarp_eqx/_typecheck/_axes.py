"""The axis names that several values share, and the error when a value does not fit."""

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
from jarp_eqx._text import HIDDEN, described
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
    is_hidden: bool = False  # whether the value lies in a `repr=False` field

    def hidden_in(self, field: str) -> "Mismatch":
        """Show no value of a `repr=False` field, and none of the keys inside it."""
        path = field if self.path == field else f"{field}.{HIDDEN}"
        return self._replace(path=path, is_hidden=True)

    def error(self, prefix: str = "") -> jaxtyping.TypeCheckError:
        reason, fix = _namesake(self.hint, self.value) or (self.reason, self.fix)
        given = described(self.value)
        if self.is_hidden and not self.is_array:  # an array shows only its type
            given = f"{HIDDEN} ({type(self.value).__name__})"
        if reason:
            given += f"; {reason}"
        return jaxtyping.TypeCheckError(
            f"{prefix}{self.path}: expected {hint_text(self.hint)}, got {given}. {fix}"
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


# Finds a mismatch in a value, given its path and the axes known so far.
Walk: TypeAlias = Callable[[Any, str, "Axes"], Mismatch | None]


class ShapeAndDtype(NamedTuple):
    """What jaxtyping reads of an array. Unlike a tracer, it can be kept."""

    shape: tuple[int, ...]
    dtype: Any


def any_array(axes: str) -> Hint:
    """The annotation of anything that has these axes, a `ShapeAndDtype` included."""
    return cast(Hint, jaxtyping.Shaped)[Any, axes]


# An axis such as "n+1" or "{k}", which binds no name.
_EXPRESSION = re.compile(r"\S*[^\s\w#*=.]\S*")


@functools.cache
def _names_only(axes: str) -> Hint:
    """Blank the expressions, which need other names or variables."""
    return any_array(_EXPRESSION.sub("_", axes))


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

    Attributes:
        variables: What an axis "{k}" reads.
        written: The axes of all the annotations, as one text. An expression with a
            name that none of them binds is an error. `None` lets it pass.
        passed: The path of each array that has passed.
        unresolved: The errors of the axes that cannot be worked out yet, as when "n+1"
            stands before the "n" that it needs.
        waiting: The values that had such axes, to be checked again.
    """

    def __init__(
        self, variables: Mapping[str, object] | None, written: str | None = None
    ) -> None:
        self.variables, self.written = variables, written
        self.passed: dict[tuple[Hint, ShapeAndDtype], str] = {}
        self.unresolved: list[tuple[Hint, Exception]] = []
        self.waiting: list[tuple[Walk, object, str]] = []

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
        for walk, value, path in items:
            self.unresolved.clear()
            if mismatch := walk(value, path, self):
                return mismatch
            if self.unresolved:
                self.waiting.append((walk, value, path))
        for walk, value, path in self.waiting:  # now that more names are bound
            self.unresolved.clear()
            if mismatch := walk(value, path, self):
                return mismatch
            for hint, error in self.unresolved:
                self._refuse_unknown_name(hint, error, path)
        return None

    def _refuse_unknown_name(self, hint: Hint, error: Exception, path: str) -> None:
        """Raise for a typo, but not for a name that is unbound as its array is None."""
        if self.written is None or not isinstance(error.__cause__, NameError):
            return
        name, text = str(error.__cause__.name), hint_text(hint)
        bound = re.findall(r"\w+", _EXPRESSION.sub("", self.written))
        if name not in bound or f"{{{name}" in text:
            raise jaxtyping.AnnotationError(
                f"{path}: the annotation {text} uses the name {name!r}, which nothing "
                "defines. Correct it: a plain name is an axis of another annotation, "
                "and a name in braces is a field or an argument."
            )

    def match(self, hint: Hint, array: Any, path: str) -> str:
        """Bind the axes of one array, or say why it does not fit."""
        try:
            reason = self._refusal(hint, array)
        except jaxtyping.AnnotationError as error:
            self.unresolved.append((hint, error))
            reason = self._refusal(_names_only(hint.dim_str), array)
        if reason:
            return reason
        if hint.dim_str and hasattr(array, "shape"):
            shape = ShapeAndDtype(tuple(array.shape), array.dtype)
            self.passed.setdefault((hint, shape), path)
        return ""

    def _refusal(self, hint: Hint, array: object) -> str:
        reason = array_refusal(hint, array)
        if "existing value" in reason and (setter := self._setter(hint, array)):
            return f"{reason}, set by {setter}"
        return reason.partition(", not any of")[0]  # a list of ten dtypes

    def _setter(self, hint: Hint, array: object) -> str | None:
        """The path of the array after which this one no longer fits."""
        passed = list(self.passed.items())
        for count in range(len(passed) + 1):
            earlier = self._with(dict(passed[:count]))
            with contextlib.suppress(jaxtyping.AnnotationError):
                if not earlier.run(lambda: isinstance(array, hint)):
                    return passed[count - 1][1] if count else None
        return None

    def _with(self, passed: Mapping[tuple[Hint, ShapeAndDtype], str]) -> "Axes":
        axes = Axes(self.variables)
        axes.passed.update(passed)
        axes.unresolved = self.unresolved
        return axes

    def attempt(self, walk: Walk, value: object, path: str) -> "Mismatch | Axes":
        """Run a walk on a copy, and return that if it passes, for `adopt`."""
        copy = self._with(self.passed)
        return copy.run(lambda: walk(value, path, copy)) or copy

    def try_out(self, walk: Walk, value: object, path: str) -> Mismatch | None:
        """Run a walk so that, if it fails half-way, it leaves no name bound."""
        result = self.attempt(walk, value, path)
        return self.adopt(result) if isinstance(result, Axes) else result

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
