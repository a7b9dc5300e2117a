"""`Module`, and the metaclass that gives it checks and its three kinds."""

import copy
import copyreg
import dataclasses
import functools
import html
import re
import types
import weakref
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, dataclass_transform

import equinox as eqx

from jarp_eqx._classes._checks import add_checks
from jarp_eqx._classes._conversion import Converter, convert_arrays_early
from jarp_eqx._classes._derived import forget
from jarp_eqx._classes._fields import array, auto, field, static
from jarp_eqx._classes._replace import replace
from jarp_eqx._classes._storage import open_boxes_on_read
from jarp_eqx._internals import is_generated
from jarp_eqx._partition._arrays import flatten
from jarp_eqx._partition._metadata import is_flat
from jarp_eqx._paths._parts import hidden_fields
from jarp_eqx._typecheck import Hint, annotations_of, enclosing_names
from jarp_eqx.tree._describe import describe

if TYPE_CHECKING:
    from equinox._module._module import _ModuleMeta as EquinoxMeta
else:
    EquinoxMeta = type(eqx.Module)

Kind = Literal["define", "frozen", "frozen_static"]


# The `Pair[int]` that made each module, by id. In the module's own `__dict__`, it
# would give `Pair[int](...)` another treedef than `Pair(...)`.
_orig_classes: dict[int, Hint] = {}


def _fresh_body(namespace: dict[str, object], kw_only: bool) -> dict[str, object]:
    """A class body that Equinox may use up, with its annotations as a dict.

    Making a dataclass changes its fields, and a second attempt needs them fresh.
    From Python 3.14 on, a body holds a function that gives its annotations, which
    Equinox would call before the names in them exist.
    """
    own = {k: v for k, v in namespace.items() if k.startswith("__annotat")}
    annotations = annotations_of(type("annotated", (), own))
    body = {
        key: copy.copy(value) if isinstance(value, dataclasses.Field) else value
        for key, value in namespace.items()
        if key not in own
    }
    marker = {"_": dataclasses.KW_ONLY} if kw_only else {}
    return {**body, "__annotations__": {**marker, **annotations}}


def _box_every_field(cls: "type[Module]") -> None:
    """Make every field metadata, whatever its marker, as `frozen_static` promises."""
    for original in dataclasses.fields(cls):
        convert = original.metadata.get("converter")
        subject = f"{cls.__name__}.{original.name}"
        if isinstance(convert, Converter):
            if convert.role == "array":
                raise TypeError(
                    f"{subject} is array(), but a frozen_static class holds only "
                    "metadata. Use @frozen, or make the field static()."
                )
            convert = dataclasses.replace(convert, role="static", subject=subject)
        else:
            convert = Converter("static", own=convert, subject=subject)
        boxed = copy.copy(original)  # the original may belong to a base class
        boxed.metadata = types.MappingProxyType(
            {**boxed.metadata, "converter": convert}
        )
        cls.__dataclass_fields__[original.name] = boxed


def _inherit_hiding(cls: "type[Module]") -> None:
    """Keep a base's hidden field out of the `repr`, even if it is declared again."""
    fields = cls.__dataclass_fields__
    for base in cls.__bases__:
        for name in hidden_fields(base):
            fields[name] = copy.copy(fields[name])  # it may belong to another base
            fields[name].repr = False


def _hash_of_metadata(self: "Module") -> int:
    """Hash the boxes, which unlike their values may hold lists and tell 1 from 1.0."""
    state = vars(self)
    return hash(tuple(state[field.name] for field in dataclasses.fields(self)))


_HASHES = {
    "define": None,
    "frozen": eqx.Module.__hash__,
    "frozen_static": _hash_of_metadata,
}


def set_kind(cls: "type[Module]", kind: Kind) -> None:
    """Decide whether a class can be assigned to and hashed, and may have leaves."""
    if kind == "frozen_static":
        _box_every_field(cls)
    if "__eq__" not in vars(cls) and cls.__hash__ in _HASHES.values():
        cls.__hash__ = _HASHES[kind]
    cls.__jarp_kind__ = kind


def _needs_no_check_for_cycles(value: object) -> bool:
    """A module's arguments were flattened when it was built, and it may be large."""
    return eqx.Module in type(value).__mro__ or is_flat(value)


@dataclass_transform(
    field_specifiers=(array, static, auto, field, eqx.field, dataclasses.field)
)
class ModuleMeta(EquinoxMeta):
    """Equinox's metaclass, plus `kw_only`, the field checks and the inherited kind."""

    def __new__(
        mcs,
        name: str,
        bases: tuple[type, ...],
        namespace: dict[str, object],
        *,
        kw_only: bool = False,
        **kwargs: Any,
    ) -> "ModuleMeta":
        body = _fresh_body(namespace, kw_only)
        try:
            cls: Any = super().__new__(mcs, name, bases, body, **kwargs)
        except TypeError as error:
            # A subclass is built before its `@define(kw_only=True)` can be seen.
            inherits = any(getattr(b, "__dataclass_fields__", None) for b in bases)
            if kw_only or not inherits or "non-default argument" not in str(error):
                raise
            return mcs.__new__(mcs, name, bases, namespace, kw_only=True, **kwargs)
        if kw_only:
            del cls.__annotations__["_"]
        cls.__jarp_names__ = enclosing_names(cls)
        add_checks(cls)
        _inherit_hiding(cls)
        if cls.__jarp_kind__ == "frozen_static":
            _box_every_field(cls)
        return cls

    if not TYPE_CHECKING:  # a visible `__call__` would hide each class's constructor

        def __call__(cls, /, *args: object, **kwargs: object) -> object:
            # Equinox flattens the arguments of a generated `__init__`, and a cycle
            # there would break JAX for the whole process.
            if is_generated(cls.__init__):
                flatten([*args, *kwargs.values()], _needs_no_check_for_cycles)
            return super().__call__(*args, **kwargs)


class Module(eqx.Module, metaclass=ModuleMeta):
    """An `equinox.Module` whose annotated fields are checked at construction.

    The checks run after `__init__` and the converters, and before `__check_init__`.
    An axis name means the same size in all the fields. `class A(Module, kw_only=True)`
    makes the fields of `A` keyword-only. In a notebook, an instance shows as a table.

    An instance of a generic class, such as `Pair[int](...)`, loses its `__orig_class__`
    in a copy or a transform.

    Examples:
        >>> class Line(jarp.Module):
        ...     x: Float[Array, " n"] = jarp.array()
        ...     y: Float[Array, " n"] = jarp.array()
        >>> Line([0.0, 1.0], [2.0, 3.0])
        Line(x=f32[2], y=f32[2])
        >>> Line([0.0, 1.0], [2.0])
        Traceback (most recent call last):
        jaxtyping.TypeCheckError: Line.y: expected Float[Array, 'n'], got float32[1]...
    """

    __jarp_kind__ = "frozen"

    # Equinox wraps a plain method in a module as soon as it is looked up. That flattens
    # `self` without our guard, and a cycle in it would break JAX for the whole process.
    @functools.partialmethod
    def _repr_html_(self) -> str | None:
        """The `describe` table, for notebooks, unless the class has its own display."""
        if inherited := getattr(super(), "_repr_html_", None):
            return inherited()
        cls = type(self)
        displays = [name for name in dir(cls) if re.fullmatch(r"_repr_\w+_", name)]
        if len(displays) > 1 or cls.__repr__ is not eqx.Module.__repr__:
            return None
        table = describe(self)._repr_html_()
        return f"<code>{html.escape(cls.__name__)}</code>{table}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        reduced = super().__reduce_ex__(max(int(protocol), 2))
        # Equinox's `__new__` would leave the copy open to assignment for ever.
        if reduced[0] is copyreg.__newobj__:  # pyright: ignore[reportAttributeAccessIssue]
            return object.__new__, (type(self),), *reduced[2:]
        return reduced

    if not TYPE_CHECKING:  # a visible `__setattr__` would allow any attribute

        @property
        def __orig_class__(self) -> Hint:
            if id(self) not in _orig_classes:
                raise AttributeError(
                    f"This {type(self).__name__} has no __orig_class__."
                )
            return _orig_classes[id(self)]

        def __setattr__(self, name: str, value: object) -> None:
            if name == "__orig_class__":
                _orig_classes[id(self)] = value
                weakref.finalize(self, _orig_classes.pop, id(self), None)
                return
            try:
                return super().__setattr__(name, value)
            except dataclasses.FrozenInstanceError:
                pass  # construction is over, or this is no field
            _assign(self, name, value)

        def __delattr__(self, name: str) -> None:
            if self.__jarp_kind__ != "define" or name in self.__dataclass_fields__:
                raise dataclasses.FrozenInstanceError(
                    f"cannot delete {type(self).__name__}.{name}"
                )
            super().__delattr__(name)


open_boxes_on_read(Module, before_post_init=convert_arrays_early)


def _assign(module: Module, name: str, value: object) -> None:
    """Change a copy first, so that a refused value leaves the module as it was."""
    cls = type(module)
    names = [field.name for field in dataclasses.fields(module)]
    if name not in names and not hasattr(getattr(cls, name, None), "__set__"):
        raise dataclasses.FrozenInstanceError(
            f"{cls.__name__} has no field {name!r} to assign; "
            f"its fields are {', '.join(names)}."
        )
    if cls.__jarp_kind__ != "define":
        raise dataclasses.FrozenInstanceError(
            f"cannot assign to {cls.__name__}.{name}: the class is frozen. "
            f"Use jarp.replace(obj, {name}=...), or decorate it with @jarp.define."
        )
    if name not in names:
        return object.__setattr__(module, name, value)
    changed, state = vars(replace(module, **{name: value})), vars(module)
    for cached in state.keys() - changed.keys():
        del state[cached]
    state[name] = changed[name]
    forget(module)
