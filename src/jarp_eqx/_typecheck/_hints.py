"""Compile an annotation to a walk over the value."""

import collections
import contextlib
import dataclasses
import functools
import types
import typing
import weakref
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import equinox as eqx
import jaxtyping

from jarp_eqx._typecheck._annotations import Hint, Namespace, annotations_of
from jarp_eqx._typecheck._axes import Axes, Mismatch, Walk, bound_names, hint_text
from jarp_eqx._typecheck._modules import Fields, Leading, batch_walk, module_walk
from jarp_eqx._typecheck._walks import (
    COLLECTIONS,
    MAPPINGS,
    accept,
    all_walk,
    array_walk,
    beartype_walk,
    collection_walk,
    has_shape_and_dtype,
    hidden_walk,
    leaves_walk,
    mapping_walk,
    tuple_walk,
    undone_if_refused,
    union_walk,
)

Check: TypeAlias = Callable[[object], Mismatch | None]

_CONTAINERS = (tuple, *COLLECTIONS, *MAPPINGS)


def _is_subclass(hint: Hint, base: Hint) -> bool:
    return isinstance(hint, type) and base in hint.__mro__


def _is_alias(hint: Hint) -> bool:
    """Whether `hint` comes from a `type` statement, or from its backport."""
    return type(hint).__name__ == "TypeAliasType"


def _substitute(hint: Hint, values: Mapping[object, Hint]) -> Hint:
    if isinstance(hint, TypeVar):
        return values.get(hint, hint)
    parameters = getattr(hint, "__parameters__", ())
    if typing.get_origin(hint) and parameters and set(parameters) <= values.keys():
        return hint[tuple(values[parameter] for parameter in parameters)]
    return hint


def _type_arguments(generic: Hint, arguments: tuple[Hint, ...]) -> dict[object, Hint]:
    """What `generic[arguments]` puts for each type variable, where that is plain."""
    sources = (generic, *getattr(generic, "__orig_bases__", ()))
    parameters = {p: None for s in sources for p in getattr(s, "__parameters__", ())}
    is_plain = all(isinstance(parameter, TypeVar) for parameter in parameters)
    return dict(zip(parameters, arguments, strict=False)) if is_plain else {}


def is_unpacked(hint: Hint) -> bool:
    """Whether `hint` is `*Ts` or `*tuple[...]`, in either spelling."""
    starred = isinstance(hint, types.GenericAlias) and hint.__unpacked__
    return starred or typing.get_origin(hint) is typing.Unpack


def _tuple_parts(hint: Hint) -> Iterator[tuple[Hint, bool]]:
    """The hints of a tuple's items, and for each whether it repeats."""
    if typing.get_origin(hint) is typing.Unpack:
        (hint,) = typing.get_args(hint)
    arguments = typing.get_args(hint)
    if typing.get_origin(hint) is not tuple or hint is typing.Tuple:  # noqa: UP006
        yield Any, True
    elif arguments and arguments[-1] is ...:
        yield arguments[0], True
    else:
        for part in arguments:
            yield from _tuple_parts(part) if is_unpacked(part) else [(part, False)]


def _needs_undoing(choice: Hint) -> bool:
    """Whether to try an alternative of a union on a copy of the axes."""
    if isinstance(choice, type) and choice.__module__ in ("builtins", "jaxtyping"):
        return False  # it binds all of its names or none
    return "PyTree" not in str(choice)  # a copy would lose the names of structures


@dataclasses.dataclass
class Compiler:
    """Compiles the annotation of one argument or field.

    It takes a hint apart only to reach the containers, arrays and modules in it.
    Whatever is left goes to beartype whole.

    Attributes:
        names: Resolves the strings in the annotation.
        axis_names: Collects the axis names that the annotation binds.
        modules: What a module must satisfy: its class, also the shapes that it
            declares, or those with the caller's axis names.
        reads_variables: Is set when an axis may be written as "{k}".
    """

    names: Namespace
    axis_names: set[str]
    modules: Literal["class", "shapes", "shared"] = "class"
    reads_variables: bool = False

    def compile(self, hint: Hint) -> Walk:
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        self.reads_variables |= "{" in str(hint) or _is_alias(origin or hint)
        if _is_subclass(hint, jaxtyping.AbstractArray):
            self.axis_names.update(bound_names(hint.dim_str))
            return array_walk(hint)
        if _is_subclass(hint, jaxtyping.PyTree):
            return self._pytree(hint)
        if origin in (typing.Union, types.UnionType):
            return self._union(hint, arguments)
        if origin is Annotated:
            return self._annotated(hint, *arguments)
        if origin in _CONTAINERS and arguments:
            return self._container(hint, origin, arguments)
        if _is_alias(origin or hint) or isinstance(hint, str | typing.ForwardRef):
            # An alias may name itself, so each level is compiled when it is reached.
            later = functools.cache(lambda: self.compile(self._expand(hint)))
            return lambda value, path, axes: later()(value, path, axes)
        if origin is typing.Final:
            return self.compile(arguments[0])
        if isinstance(hint, typing.NewType):
            return self.compile(hint.__supertype__)
        if isinstance(hint, TypeVar):
            return self._variable(hint)
        if hint is typing.Self:
            return self.compile(self.names.self_type)
        return self._leaf(hint, origin, arguments)

    def _expand(self, hint: Hint) -> Hint:
        alias = typing.get_origin(hint) or hint
        if not _is_alias(alias):
            return self.names.resolve(hint)
        try:
            value = alias.__value__
        except NameError:
            return Any
        return _substitute(value, _type_arguments(alias, typing.get_args(hint)))

    def _variable(self, hint: TypeVar) -> Walk:
        with contextlib.suppress(NameError):  # bounds are evaluated when read
            if choices := hint.__constraints__:
                return self._union(" | ".join(map(hint_text, choices)), choices)
            if hint.__bound__:
                return self.compile(hint.__bound__)
        return self.compile(Any)

    def _leaf(self, hint: Hint, origin: Hint, arguments: tuple[Hint, ...]) -> Walk:
        # A class may derive from a container hint, as in `class Row(list[int])`.
        cls = origin or hint
        is_container = isinstance(cls, type) and issubclass(cls, abc.Iterable)
        bases = getattr(cls, "__orig_bases__", ()) if is_container else ()
        values = _type_arguments(cls, arguments)
        parts = [
            self.compile(_substitute(base, values))
            for base in bases
            if isinstance(parent := typing.get_origin(base), type)
            and issubclass(parent, abc.Iterable)
        ]
        if hint is not Any and not is_unpacked(hint):
            parts.insert(0, beartype_walk(hint))
        if self.modules != "class":
            parts.append(module_walk(fields_of, self.modules == "shared"))
        if self.modules == "shared" and _is_subclass(cls, eqx.Module):
            self.axis_names.update(fields_of(cls).axis_names)
        if len(parts) > 1:
            return all_walk(*parts)
        return parts[0] if parts else accept

    def _union(self, hint: Hint, arguments: tuple[Hint, ...]) -> Walk:
        choices = [choice for choice in arguments if choice is not types.NoneType]
        walks = [self.compile(choice) for choice in choices]
        for i, choice in enumerate(choices[:-1]):
            if _needs_undoing(choice):
                walks[i] = undone_if_refused(walks[i])
        return union_walk(hint, walks, len(choices) < len(arguments))

    def _annotated(self, hint: Hint, inner: Hint, *notes: object) -> Walk:
        *earlier, last = notes
        rest: Hint = Annotated[(inner, *earlier)] if earlier else inner  # pyright: ignore[reportInvalidTypeForm]
        if isinstance(last, Leading):
            modules = "shared" if self.modules == "shared" else "shapes"
            self.axis_names.update(bound_names(last.axes))
            member = Compiler(self.names, self.axis_names, modules).compile(rest)
            return batch_walk(hint, last, member)
        if type(last).__module__.startswith("beartype."):  # a validator
            validate = beartype_walk(Annotated[object, last])
            return all_walk(self.compile(rest), validate)
        return self.compile(rest)

    def _container(self, hint: Hint, origin: type, arguments: tuple[Hint, ...]) -> Walk:
        if origin is tuple:
            parts = list(_tuple_parts(hint))
            repeated = next((i for i, (_, many) in enumerate(parts) if many), None)
            walks = [self.compile(part) for part, _ in parts]
            return tuple_walk(hint, walks, repeated)
        if origin in MAPPINGS:
            key, item = self.compile(arguments[0]), self.compile(arguments[-1])
            return mapping_walk(hint, key, item)
        if origin is collections.Counter:
            return mapping_walk(hint, self.compile(arguments[0]), accept)
        item = tuple[arguments] if origin is abc.ItemsView else arguments[0]  # pyright: ignore[reportInvalidTypeForm]
        return collection_walk(hint, self.compile(item))

    def _pytree(self, hint: Hint) -> Walk:
        """jaxtyping checks a `PyTree[...]`, but sees no path, batch or field in it."""
        leaf: Hint = getattr(hint, "leaftype", object)
        cls: Hint = leaf.__origin__ if typing.get_origin(leaf) is Annotated else leaf
        is_array = _is_subclass(cls, jaxtyping.AbstractArray) and "?" not in cls.dim_str
        if not is_array and not _is_subclass(cls, eqx.Module):
            self.compile(leaf)  # for the axis names in it
            return beartype_walk(hint)
        # An array type may be a node itself, as a sparse matrix is.
        whole = cls.array_type if is_array else cls

        def is_leaf(x: object) -> bool:
            return has_shape_and_dtype(x) if whole is Any else isinstance(x, whole)

        leaves = undone_if_refused(leaves_walk(self.compile(leaf), is_leaf))
        if hint.structure is None:
            return leaves
        return all_walk(leaves, beartype_walk(hint))


def compile_hint(hint: Hint) -> Check:
    """Turn a resolved annotation into a function that finds a mismatch."""
    walk = Compiler(Namespace("a value", {}, {}), set()).compile(hint)
    return lambda value: walk(value, "", Axes())


_fields: weakref.WeakKeyDictionary[type, Fields] = weakref.WeakKeyDictionary()


def fields_of(cls: type) -> Fields:
    """Compiled at first use, when the names defined below the class exist."""
    if (known := _fields.get(cls)) is not None:
        return known
    walks, reads_fields, axis_names = {}, False, set()
    for field in dataclasses.fields(cls):
        name = field.name
        owner = next((c for c in cls.__mro__ if _declares(c, name)), cls)
        compiler = Compiler(Namespace.of_field(owner, name), axis_names)
        is_off = any(vars(c).get("__no_type_check__") for c in (cls, owner))
        hint = Any if is_off else compiler.names.resolve(field.type)
        walk = compiler.compile(hint)
        walks[name] = walk if field.repr else hidden_walk(walk)
        reads_fields |= compiler.reads_variables
    return _fields.setdefault(cls, Fields(walks, reads_fields, axis_names))


def _declares(cls: type, name: str) -> bool:
    return dataclasses.is_dataclass(cls) and name in annotations_of(cls)
