"""Check a value against an annotation, and a module against those of its fields.

We take an annotation apart only to reach the containers, arrays and modules in it, and
visit every item where beartype samples one. Whatever is left goes to beartype whole.
"""

import collections
import dataclasses
import functools
import types
import typing
from collections import abc
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import equinox as eqx
import jax
import jaxtyping

from jarp_eqx._internals import ignoring
from jarp_eqx._partition._metadata import Box
from jarp_eqx._paths._parts import below, parts
from jarp_eqx._typecheck._annotations import (
    Hint,
    Namespace,
    annotations_of,
    is_subclass,
    is_union,
    substitute,
)
from jarp_eqx._typecheck._axes import Axes, Mismatch, Walk
from jarp_eqx._typecheck._batch import Leading, batch_mismatch

_SCALARS = (str, int, float, bool)
_MAPPINGS = (
    *(dict, collections.OrderedDict, collections.defaultdict, collections.ChainMap),
    *(abc.Mapping, abc.MutableMapping),
)
_CONTAINERS = {
    *(tuple, list, set, frozenset, collections.deque, *_MAPPINGS),
    *(abc.Sequence, abc.MutableSequence, abc.Set, abc.MutableSet),
    *(abc.Collection, abc.Container, abc.Iterable, abc.Reversible),
    *(abc.KeysView, abc.ValuesView, abc.ItemsView, collections.Counter),
}


def is_unpacked(hint: Hint) -> bool:
    """Whether `hint` is `*Ts` or `*tuple[...]`, in either spelling."""
    starred = isinstance(hint, types.GenericAlias) and hint.__unpacked__
    return starred or typing.get_origin(hint) is typing.Unpack


def _tuple_hints(hint: Hint) -> list[Hint]:
    """The hints of a tuple's items. A `...` follows the one that repeats, if any."""
    if typing.get_origin(hint) is typing.Unpack:
        (hint,) = typing.get_args(hint)
    if typing.get_origin(hint) is not tuple:  # a `*Ts`
        return [Any, ...]
    hints = []
    for item in typing.get_args(hint):
        hints += _tuple_hints(item) if is_unpacked(item) else [item]
    return hints


def _items(hint: Hint, value: Any) -> Iterable[tuple[Hint, object, object]] | None:
    """Each item of a container with its hint and its key; `None` if they do not fit."""
    origin: Hint = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if not isinstance(value, origin):
        return None
    if origin is tuple:
        hints = _tuple_hints(hint)
        if ... in hints:
            at = hints.index(...) - 1
            hints[at : at + 2] = [hints[at]] * (len(value) - len(hints) + 2)
        fits = len(hints) == len(value)
        return zip(hints, value, range(len(value)), strict=True) if fits else None
    if origin in _MAPPINGS:
        keys = [(arguments[0], key, key) for key in value]
        return keys + [(arguments[-1], item, key) for key, item in value.items()]
    if not isinstance(value, abc.Collection) or isinstance(value, Iterator):
        return ()  # looking at its items would use them up
    item_hint = tuple[arguments] if origin is abc.ItemsView else arguments[0]  # pyright: ignore[reportInvalidTypeForm]
    return ((item_hint, item, index) for index, item in enumerate(value))


def _has_shape_and_dtype(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _array_mismatch(hint: Hint, value: Any, path: str, axes: Axes) -> Mismatch | None:
    try:
        reason = axes.match(hint, value, path)
    except AttributeError:
        if not isinstance(value, eqx.Module) or _has_shape_and_dtype(value):
            raise
        name = type(value).__name__
        fix = f"For a batch of modules, write jarp.Batch[{name}, {hint.dim_str!r}]."
        return Mismatch(path, hint, value, f"{name} is not an array", fix)
    if not reason:
        return None
    return Mismatch(path, hint, value, reason, is_array=eqx.is_array(value))


@functools.cache
def _beartype() -> Callable[[object, Hint], bool]:
    # Importing beartype is slow, so it waits for the first check that needs it.
    from beartype import BeartypeConf
    from beartype.door import is_bearable
    from beartype.roar import BeartypeException, BeartypeWarning

    conf = BeartypeConf(is_pep484_tower=True)

    def fits(value: object, hint: Hint) -> bool:
        if typing.get_origin(hint) is type and typing.get_args(hint):
            # beartype knows `type[A]` by its text, and so keeps the first class A.
            hint = typing.Type[typing.get_args(hint)]  # noqa: UP006
        try:
            with ignoring(BeartypeWarning):  # it warns about older spellings of a hint
                return is_bearable(value, hint, conf=conf)
        except BeartypeException:  # a hint that it cannot check, such as a protocol
            return True

    return fits


def _other_mismatch(hint: Hint, value: Any, path: str, axes: Axes) -> Mismatch | None:
    try:
        if hint is Any or type(value) is hint or _beartype()(value, hint):
            return None
    except jaxtyping.AnnotationError as error:  # from inside a `PyTree[...]`
        axes.unresolved.append((hint, error))
        return None
    return Mismatch(path, hint, value)


def _needs_undoing(choice: Hint) -> bool:
    """Whether to try an alternative of a union on a copy of the axes."""
    if choice in _SCALARS or is_subclass(choice, jaxtyping.AbstractArray):
        return False  # it binds all of its names or none
    return "PyTree" not in str(choice)  # a copy would lose the names of structures


def _nearness(mismatch: Mismatch) -> tuple[int, bool, bool]:
    return len(mismatch.path), mismatch.is_array, "size" in mismatch.reason


class Check(NamedTuple):
    """One annotation. Call it with a value, its path, and the axes known so far.

    Attributes:
        hint: The annotation.
        names: Resolves the strings that are left in it.
        modules: What a module must satisfy: its class, also the shapes that it
            declares, or those with the caller's axis names.
    """

    hint: Hint
    names: Namespace
    modules: Literal["class", "shapes", "shared"] = "class"

    def of(self, hint: Hint) -> "Check":
        return Check(hint, self.names, self.modules)

    def written_axes(self) -> str:
        """All the axes in the annotation, as one text."""
        texts = []
        for hint in self.names.nested(self.hint):
            if is_subclass(hint, jaxtyping.AbstractArray) or isinstance(hint, Leading):
                texts.append(hint.dim_str)
            elif self.modules == "shared" and is_subclass(hint, eqx.Module):
                texts.append(fields_of(hint).written_axes)
        return " ".join(texts)

    def __call__(self, value: object, path: str, axes: Axes) -> Mismatch | None:
        hint = self.hint
        if type(value) is hint and hint in _SCALARS:
            return None  # the commonest case, as for each word of a vocabulary
        if is_subclass(hint, jaxtyping.AbstractArray):
            return _array_mismatch(hint, value, path, axes)
        if is_subclass(hint, jaxtyping.PyTree):
            return self._pytree(value, path, axes)
        if is_union(hint):
            return self._union(value, path, axes)
        if typing.get_origin(hint) is Annotated:
            return self._annotated(value, path, axes)
        if typing.get_origin(hint) in _CONTAINERS and typing.get_args(hint):
            return self._container(value, path, axes)
        if (meaning := self.names.expand(hint)) is not hint:
            return self.of(meaning)(value, path, axes)
        if mismatch := _other_mismatch(hint, value, path, axes):
            return mismatch
        for base in _item_bases(hint):
            if mismatch := self.of(base)(value, path, axes):
                return mismatch
        if self.modules != "class" and isinstance(value, eqx.Module):
            return self._module(value, path, axes)
        return None

    def _container(self, value: object, path: str, axes: Axes) -> Mismatch | None:
        items = _items(self.hint, value)
        if items is None:
            return Mismatch(path, self.hint, value)
        for hint, item, key in items:
            if mismatch := self.of(hint)(item, f"{path}.{key}", axes):
                return mismatch
        return None

    def _union(self, value: object, path: str, axes: Axes) -> Mismatch | None:
        """If no alternative fits, report the one that came nearest."""
        arguments = typing.get_args(self.hint)
        if value is None and types.NoneType in arguments:
            return None
        choices, mismatches = [x for x in arguments if x is not types.NoneType], []
        for choice in choices:
            check = self.of(choice)
            if choice is not choices[-1] and _needs_undoing(choice):
                mismatches.append(axes.try_out(check, value, path))
            else:
                mismatches.append(check(value, path, axes))
            if mismatches[-1] is None:
                return None
        nearest = max(mismatches, key=_nearness)
        if nearest.path != path:
            return nearest
        reason = nearest.reason if nearest.is_array else ""
        return nearest._replace(hint=self.hint, reason=reason)

    def _annotated(self, value: object, path: str, axes: Axes) -> Mismatch | None:
        inner, *earlier, last = typing.get_args(self.hint)
        rest = self.of(Annotated[(inner, *earlier)] if earlier else inner)  # pyright: ignore[reportInvalidTypeForm]
        if isinstance(last, Leading):
            if self.modules == "class":
                rest = rest._replace(modules="shapes")
            return batch_mismatch(self.hint, rest, value, path, axes)
        mismatch = rest(value, path, axes)
        is_validator = type(last).__module__.startswith("beartype.")
        if is_validator and not mismatch:
            return _other_mismatch(Annotated[object, last], value, path, axes)
        return mismatch

    def _pytree(self, value: object, path: str, axes: Axes) -> Mismatch | None:
        """jaxtyping checks a `PyTree[...]`, but sees no path, batch or field in it."""
        leaf: Hint = getattr(self.hint, "leaftype", object)
        cls: Hint = leaf.__origin__ if typing.get_origin(leaf) is Annotated else leaf
        is_array = is_subclass(cls, jaxtyping.AbstractArray) and "?" not in cls.dim_str
        if is_array or is_subclass(cls, eqx.Module):
            # An array type may be a node itself, as a sparse matrix is.
            walk = _leaves_walk(self.of(leaf), cls.array_type if is_array else cls)
            mismatch = axes.try_out(walk, value, path)
            if mismatch or self.hint.structure is None:
                return mismatch
        return _other_mismatch(self.hint, value, path, axes)

    def _module(self, module: eqx.Module, path: str, axes: Axes) -> Mismatch | None:
        """Compare the arrays of a module with the shapes that its class declares."""
        fields, state = fields_of(type(module)), vars(module)
        own = Axes(fields.variables(module))
        items = [
            (_arrays_only(check), state[name], f"{path}.{name}")
            for name, check in fields.checks.items()
            if name in state and not isinstance(state[name], Box)
        ]
        if mismatch := own.run(lambda: own.check(items)):
            batch = f"jarp.Batch[{type(module).__name__}, 'b']"
            fix = f"If this is a batch, annotate it as {batch}, or call under vmap."
            return mismatch._replace(fix=fix)
        return axes.adopt(own) if self.modules == "shared" else None


def _item_bases(hint: Hint) -> list[Hint]:
    """The container hints that a class derives from, as in `class Row(list[int])`."""
    bases = getattr(typing.get_origin(hint) or hint, "__orig_bases__", ())
    iterable = (base for base in bases if hasattr(typing.get_origin(base), "__iter__"))
    return [substitute(base, hint) for base in iterable]


def _leaves_walk(leaf: Walk, cls: Hint) -> Walk:
    def is_leaf(node: object) -> bool:
        return _has_shape_and_dtype(node) if cls is Any else isinstance(node, cls)

    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        for keys, x in jax.tree.leaves_with_path(value, is_leaf):
            if mismatch := leaf(x, below(path, keys), axes):
                is_hidden = any(p.is_hidden and p.value is x for p in parts(value))
                return mismatch.hidden_in(path) if is_hidden else mismatch
        return None

    return walk


def _arrays_only(field: Walk) -> Walk:
    """Transforms put `None`, masks and tracers in any field, and that is no error."""

    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        mismatch = field(value, path, axes)
        return mismatch if mismatch and mismatch.is_array else None

    return walk


def _hiding(field: Walk) -> Walk:
    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        mismatch = field(value, path, axes)
        return mismatch and mismatch.hidden_in(path)

    return walk


class Fields(NamedTuple):
    """The annotations of one module class."""

    checks: Mapping[str, Walk]
    written_axes: str

    def variables(self, module: object) -> dict[str, object] | None:
        """What an axis "{n}" reads. Inside `__init__`, some fields are not set yet."""
        if "{" not in self.written_axes:  # a scope without variables opens much faster
            return None
        values = {n: getattr(module, n) for n in self.checks if hasattr(module, n)}
        return {"self": module, **values}

    def mismatch(self, module: object, values: Mapping[str, object]) -> Mismatch | None:
        """Check `values`, by name, as fields of `module`."""
        owner = type(module).__name__
        axes = Axes(self.variables(module), self.written_axes)
        items = [(self.checks[n], value, f"{owner}.{n}") for n, value in values.items()]
        return axes.run(lambda: axes.check(items))


@functools.lru_cache(maxsize=1024)
def fields_of(cls: type) -> Fields:
    """Read at first use, when the names defined below the class exist."""
    checks, texts = {}, []
    for field in dataclasses.fields(cls):
        owner = next((c for c in cls.__mro__ if _declares(c, field.name)), cls)
        names = Namespace.of_field(owner, field.name)
        is_off = any(vars(c).get("__no_type_check__") for c in (cls, owner))
        check = Check(Any if is_off else names.resolve(field.type), names)
        checks[field.name] = check if field.repr else _hiding(check)
        texts.append(check.written_axes())
    return Fields(checks, " ".join(texts))


def _declares(cls: type, name: str) -> bool:
    return dataclasses.is_dataclass(cls) and name in annotations_of(cls)
