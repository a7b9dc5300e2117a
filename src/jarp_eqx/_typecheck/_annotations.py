"""Read annotations, and resolve the names in them."""

import dataclasses
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jaxtyping

from jarp_eqx._internals import enclosing_locals

# A resolved annotation. Python has no type for these.
Hint: TypeAlias = Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    # Annotations are evaluated when they are read, and may name what is not there yet.
    def annotations_of(owner: object) -> dict[str, Hint]:
        return get_annotations(owner, format=Format.FORWARDREF)

    def signature_of(fn: Callable[..., object]) -> inspect.Signature:
        return inspect.signature(fn, annotation_format=Format.FORWARDREF)

    def _unevaluated(owner: object) -> dict[str, Hint]:
        return get_annotations(owner, format=Format.STRING)

else:
    annotations_of = _unevaluated = inspect.get_annotations
    signature_of = inspect.signature


def enclosing_names(owner: Callable[..., object]) -> dict[str, object]:
    """What string annotations name among the locals of the enclosing functions.

    Call this while `owner` is being defined: afterwards those frames are gone.
    """
    qualname = getattr(owner, "__qualname__", "")
    if "<locals>" not in qualname:
        return {}
    texts = [text for text in _unevaluated(owner).values() if isinstance(text, str)]
    return enclosing_locals(qualname, set(re.findall(r"\w+", " ".join(texts))))


def is_subclass(hint: Hint, base: Hint) -> bool:
    return isinstance(hint, type) and base in hint.__mro__


def is_union(hint: Hint) -> bool:
    return typing.get_origin(hint) in (typing.Union, types.UnionType)


def substitute(hint: Hint, generic: Hint) -> Hint:
    """Fill the type variables of `hint` with the arguments of an alias or a class."""
    origin = typing.get_origin(generic)
    sources = (origin, *getattr(origin, "__orig_bases__", ()))
    parameters = {p: None for s in sources for p in getattr(s, "__parameters__", ())}
    # Without arguments this gives the very same hint, by which `nested` knows a cycle.
    if not parameters or not all(isinstance(p, TypeVar) for p in parameters):
        return hint
    values = dict(zip(parameters, typing.get_args(generic), strict=False))
    if isinstance(hint, TypeVar):
        return values.get(hint, hint)
    if typing.get_origin(hint) and (own := getattr(hint, "__parameters__", ())):
        return hint[tuple(values.get(parameter, parameter) for parameter in own)]
    return hint


def _type_parameters(owner: object) -> dict[str, object]:
    return {p.__name__: p for p in getattr(owner, "__type_params__", ())}


def _exists_only_for_type_checkers(error: Exception) -> bool:
    """Whether `error` is about a lazy submodule, or a class generic only in stubs."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, types.ModuleType | type)
    return isinstance(error, TypeError) and "is not subscriptable" in str(error)


class Namespace(NamedTuple):
    """The names that one annotation can see, and where it stands, for errors."""

    subject: str
    module_names: dict[str, object]
    local_names: Mapping[str, object]
    self_type: Hint = Any  # a function is decorated before its class exists

    @classmethod
    def of_function(
        cls, fn: Callable[..., object], subject: str, enclosing: Mapping[str, object]
    ) -> "Namespace":
        fn = inspect.unwrap(fn)
        local_names = {**enclosing, **_type_parameters(fn)}
        return cls(subject, getattr(fn, "__globals__", {}), local_names)

    @classmethod
    def of_field(cls, owner: type, name: str) -> "Namespace":
        """`owner` is the class whose body declares the field."""
        fields = {field.name for field in dataclasses.fields(owner)}
        # The default of a field may be a class, but is no type alias.
        nested = {n: v for n, v in vars(owner).items() if n not in fields}
        local_names = {
            **nested.get("__jarp_names__", {}),
            **{n: v for n, v in nested.items() if isinstance(v, type)},
            **_type_parameters(owner),
            owner.__name__: owner,
            "Self": owner,
        }
        module_names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        return cls(f"{owner.__name__}.{name}", module_names, local_names, owner)

    def resolve(self, annotation: Hint) -> Hint:
        """Evaluate the strings in an annotation. An unknown name stands for `Any`."""
        holder = type("holder", (), {"__annotations__": {"value": annotation}})
        unknown: dict[str, object] = {}
        while True:
            try:
                names = {**self.local_names, **unknown}
                return typing.get_type_hints(
                    holder, self.module_names, names, include_extras=True
                )["value"]
            except Exception as error:  # evaluating a string can raise anything
                name = error.name if isinstance(error, NameError) else None
                # `Any` cannot stand for every name, as in `Any(1)`.
                is_from_any = bool(unknown) and not isinstance(error, ValueError)
                if name and name not in unknown:
                    unknown[name] = Any
                elif is_from_any or _exists_only_for_type_checkers(error):
                    return Any
                else:
                    error.add_note(f"Correct the annotation of {self.subject}.")
                    raise

    def expand(self, hint: Hint) -> Hint:
        """What an alias, a type variable or the like stands for; any other as it is."""
        origin = typing.get_origin(hint) or hint
        try:
            if type(origin).__name__ == "TypeAliasType":  # the backport's class too
                return substitute(origin.__value__, hint)
            if isinstance(hint, TypeVar):
                return typing.Union[hint.__constraints__ or hint.__bound__ or Any]  # noqa: UP007  # pyright: ignore[reportInvalidTypeForm]
        except NameError:  # these are evaluated when they are read
            return Any
        if isinstance(hint, str | typing.ForwardRef):
            return self.resolve(hint)
        if isinstance(hint, typing.NewType):
            return hint.__supertype__
        if typing.get_origin(hint) is typing.Final:
            return typing.get_args(hint)[0]
        return self.self_type if hint is typing.Self else hint

    def nested(self, hint: Hint) -> Iterable[Hint]:
        """A hint and all those inside it, behind aliases too."""
        pending, seen = [hint], {}
        while pending:
            hint = pending.pop()
            # An alias may refer to itself, and a string may be part of a `Literal`.
            if id(hint) not in seen and not isinstance(hint, str | typing.ForwardRef):
                seen[id(hint)] = hint
                pending += typing.get_args(hint)
                pending.append(self.expand(typing.get_origin(hint) or hint))
                pending.append(getattr(hint, "leaftype", Any))  # of a `PyTree[...]`
        return seen.values()


def _dtype_names(hint: Hint) -> str:
    """The dtypes that an array type accepts, with "int float" for any."""
    if not is_subclass(hint, jaxtyping.AbstractArray):
        return "int float" if hint is jaxtyping.Array else ""
    return str(hint.dtypes) if isinstance(hint.dtypes, tuple | list) else "int float"


class ArrayHint(NamedTuple):
    """What the annotation of an `array()` field says about converting its value.

    Attributes:
        kind: What numbers become, if the annotation takes no integers.
        is_list: Whether it asks for a list of arrays, and not for one array.
        names_integers: Whether it asks for integers, and does not merely allow them.
    """

    kind: type[float | complex] | None = None
    is_list: bool = False
    names_integers: bool = False


def array_hint(owner: type, name: str) -> ArrayHint:
    """Read the annotation of a field. `owner` is the class whose body declares it."""
    try:
        names = Namespace.of_field(owner, name)
        hint = names.resolve(annotations_of(owner)[name])
        by_array_type = list(map(_dtype_names, names.nested(hint)))
    except Exception:  # a plain Equinox module may have any annotation at all
        return ArrayHint()
    dtypes = "".join(by_array_type)
    choices = typing.get_args(hint) if is_union(hint) else [hint]
    origins = {typing.get_origin(x) for x in choices if x is not types.NoneType}
    is_list = bool(dtypes) and origins <= {list, Sequence}
    if not dtypes or "int" in dtypes:
        only_integers = ("int" in x and "float" not in x for x in by_array_type)
        is_int = [x for x in choices if x is not types.NoneType] == [int]
        return ArrayHint(None, is_list, is_int or any(only_integers))
    if "float" in dtypes:
        return ArrayHint(float, is_list)
    return ArrayHint(complex if "complex" in dtypes else None, is_list)
