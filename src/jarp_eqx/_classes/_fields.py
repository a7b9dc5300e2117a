"""The field markers: `array`, `static`, `auto` and `field`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict, Unpack

import equinox as eqx

from jarp_eqx._classes._checks import add_checks
from jarp_eqx._classes._conversion import Converter, convert_arrays_early
from jarp_eqx._classes._storage import open_boxes_on_read
from jarp_eqx._core._bounds import Bounds, BoundsLike, Transform, parse_transform
from jarp_eqx._core._metadata import detach
from jarp_eqx._core._paths import Role
from jarp_eqx._typecheck import annotations_of, array_hint


class FieldOptions(TypedDict, total=False):
    """The options of every marker, for type checkers."""

    default: Any
    default_factory: Callable[[], Any]
    factory: Callable[[], Any]
    converter: Callable[[Any], Any] | None
    init: bool
    repr: bool
    hash: bool | None
    compare: bool
    metadata: Mapping[Any, Any] | None
    kw_only: bool


class DataOptions(FieldOptions, total=False):
    """The options of a field that may hold arrays."""

    trainable: bool
    bounds: BoundsLike | None
    transform: Transform | None


_CONSTRAINTS = "trainable", "bounds", "transform"
_DEFAULTS = "default", "default_factory", "factory"


def _without(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


class Marker(dataclasses.Field):
    """A dataclass field that prepares the class that it is declared in.

    A plain `equinox.Module` knows nothing of markers, so each one adds the methods that
    it needs to its class.

    Attributes:
        options: The options as they were written.
        constraints: Its `trainable`, `bounds` and `transform`, inherited ones included.
    """

    __slots__ = ("constraints", "options")

    def __init__(self, role: Role, options: Mapping[str, Any]) -> None:
        for_equinox = _without(options, (*_CONSTRAINTS, "converter", "factory"))
        for_equinox["metadata"] = options.get("metadata") or {}
        if "factory" in options:
            for_equinox["default_factory"] = options["factory"]
        elif "default" in options and type(options["default"]).__hash__ is None:
            # Dataclasses refuse such a default, since instances would share it.
            default = for_equinox.pop("default")
            for_equinox["default_factory"] = functools.partial(detach, default)
        converter = Converter(role, own=options.get("converter"))
        converter.is_hidden = not options.get("repr", True)
        plain = eqx.field(converter=converter, static=role == "static", **for_equinox)
        for slot in dataclasses.Field.__slots__:  # pyright: ignore[reportAttributeAccessIssue]
            setattr(self, slot, getattr(plain, slot))
        self.options = options
        self.constraints = {n: options[n] for n in _CONSTRAINTS if n in options}

    @property
    def converter(self) -> Converter:
        return self.metadata["converter"]

    def __set_name__(self, owner: type, name: str) -> None:
        self.converter.subject = f"{owner.__name__}.{name}"
        self.converter.read_hint = functools.cache(lambda: array_hint(owner, name))
        open_boxes_on_read(owner, before_post_init=convert_arrays_early)
        if self.constraints:
            _pass_on_constraints(owner)
        if self.constraints.get("bounds") is not None:
            add_checks(owner)

    def __setattr__(self, attribute: str, value: object) -> None:
        # `dataclasses` names a field once the class exists. That is after
        # `__init_subclass__` has added what is inherited, and after `__set_name__`,
        # whose errors Python 3.11 hides behind a `RuntimeError`.
        if attribute == "name" and hasattr(self, "metadata"):  # not while it is made
            self._parse_constraints()
        super().__setattr__(attribute, value)

    def _parse_constraints(self) -> None:
        converter, subject = self.converter, self.converter.subject
        trainable, bounds, transform = map(self.constraints.get, _CONSTRAINTS)
        if bounds is not None and transform is not None:
            raise ValueError(
                f"{subject} has both bounds and a transform. Drop one, or use a "
                "transform that keeps the bounds."
            )
        converter.trainable = trainable is not False
        if bounds is not None:
            converter.bounds = Bounds.parse(bounds, subject)
        if transform is not None:
            converter.transform = parse_transform(transform, subject)

    def __hash__(self) -> int:
        # No class hears of a marker in an annotation. But `Annotated` hashes its
        # arguments for a cache, and lets any error through but a `TypeError`.
        if self.name is None:
            raise ValueError(
                "A marker has no effect in an annotation. It goes after the "
                "equals sign, as in `x: Array = jarp.array(trainable=False)`."
            )
        return id(self)


def _declarations(cls: type, name: str) -> list[dataclasses.Field[Any]]:
    """Each declaration of a field in the bases of a class, the most derived last."""
    fields = (
        vars(base).get("__dataclass_fields__", {}).get(name)
        for base in reversed(cls.__mro__[1:])
    )
    return list(dict.fromkeys(filter(None, fields)))


def _in_force(constraints: Mapping[str, Any]) -> dict[str, Any]:
    """Without `trainable=True`, `bounds=None` and `transform=None`, which lift one."""
    return {k: v for k, v in constraints.items() if v is not None and v is not True}


def _merged_constraints(fields: Iterable[object]) -> dict[str, Any]:
    """The constraints that hold after all these declarations of one field."""
    merged: dict[str, Any] = {}
    for field in fields:
        stated = field.options if isinstance(field, Marker) else {}
        if "bounds" in stated or "transform" in stated:  # either replaces both
            merged = _without(merged, ("bounds", "transform"))
        merged |= {name: stated[name] for name in _CONSTRAINTS if name in stated}
    return _in_force(merged)


def _as_marker(given: object, inherited: Marker) -> Marker:
    """The marker for a field that is declared again with a default or a plain field."""
    if isinstance(given, dataclasses.Field):
        names = "default", "default_factory", "init", "repr", "compare", "kw_only"
        options = {name: getattr(given, name) for name in names}
        options = {k: v for k, v in options.items() if v is not dataclasses.MISSING}
        options["converter"] = given.metadata.get("converter")
        options["metadata"] = _without(given.metadata, ["converter"])
    elif given is dataclasses.MISSING:
        options = _without(inherited.options, _CONSTRAINTS)
    else:
        options = _without(inherited.options, (*_CONSTRAINTS, *_DEFAULTS))
        options["default"] = given
    return Marker(inherited.converter.role, options)


def _inherit_constraints(cls: type, name: str) -> None:
    """Let a field that `cls` declares again keep the constraints that it had."""
    earlier = _declarations(cls, name)
    given: Any = vars(cls).get(name, dataclasses.MISSING)
    is_static = isinstance(given, dataclasses.Field) and given.metadata.get("static")
    if is_static or not _merged_constraints(earlier):
        return
    if not isinstance(given, Marker):
        markers = [field for field in earlier if isinstance(field, Marker)]
        given = _as_marker(given, markers[-1])
        setattr(cls, name, given)
    given.constraints = _merged_constraints([*earlier, given])
    given.__set_name__(cls, name)


def _refuse_lost_constraints(cls: type, name: str, field: object) -> None:
    """Dataclasses take a field whole from the first base that has it."""
    if isinstance(field, dataclasses.Field) and field.metadata.get("static"):
        return
    kept = field.constraints if isinstance(field, Marker) else {}
    merged = _merged_constraints(_declarations(cls, name))
    for option in _CONSTRAINTS:
        if _in_force(kept).get(option) is not merged.get(option):
            raise TypeError(
                f"{cls.__name__}.{name} would lose the {option}= that one of its bases "
                "gives it, since a dataclass takes a field from the first base that "
                f"has it. Declare {name} again in {cls.__name__}, which keeps the "
                "options of all its bases."
            )


def _pass_on_constraints(owner: Any) -> None:
    """Give `owner` an `__init_subclass__` that keeps constraints, unless it has one."""
    hooks = (vars(base).get("__init_subclass__") for base in owner.__mro__)
    if any(hasattr(hook, "written_by_user") for hook in hooks):
        return
    own = vars(owner).get("__init_subclass__")

    def __init_subclass__(cls: Any, **kwargs: object) -> None:
        if own is None:
            super(owner, cls).__init_subclass__(**kwargs)
        else:
            own.__get__(None, cls)(**kwargs)
        inherited = {}
        for base in reversed(cls.__mro__[1:]):
            inherited |= getattr(base, "__dataclass_fields__", {})
        declared_again = annotations_of(cls)
        for name, field in inherited.items():
            if name in declared_again:
                _inherit_constraints(cls, name)
            else:
                _refuse_lost_constraints(cls, name, field)

    owner.__init_subclass__ = hook = classmethod(__init_subclass__)
    hook.written_by_user = own  # pyright: ignore[reportAttributeAccessIssue]


def _marker(role: Role, options: Mapping[str, Any]) -> Any:
    known = (FieldOptions if role == "static" else DataOptions).__annotations__
    if unknown := options.keys() - known.keys():
        kind = "static field" if role == "static" else "field"
        raise TypeError(
            f"Unknown {kind} option {min(unknown)!r}; the options are "
            f"{', '.join(known)}."
        )
    trainable = options.get("trainable", True)
    if not isinstance(trainable, bool):
        raise TypeError(f"trainable={trainable!r} is not valid; use True or False.")
    defaults = [name for name in _DEFAULTS if name in options]
    if len(defaults) > 1:
        raise ValueError(f"Give only one of {' and '.join(defaults)}.")
    return Marker(role, options)


def array(**options: Unpack[DataOptions]) -> Any:
    """Declare a field that is always data.

    A number, a NumPy array or a nested list of scalars becomes one JAX array that is
    not weakly typed. Any other PyTree keeps its structure and has its leaves converted.
    `None` and `jax.ShapeDtypeStruct` stay as they are.

    If the annotation asks for floats, as `Float[Array, ""]` does, Python and NumPy
    integers are converted to floats. The options are those of
    [`field`][jarp_eqx.field].

    Examples:
        >>> class Spring(eqx.Module):
        ...     stiffness: Array = jarp.array(default=[1.0, 2.0])
        >>> Spring().stiffness
        Array([1., 2.], dtype=float32)
    """
    return _marker("array", options)


def static(**options: Unpack[FieldOptions]) -> Any:
    """Declare a field that is always metadata, and so is never traced.

    Values are compared by type as well, so `2` differs from `2.0`. An array anywhere in
    the value is an error. The options are those of [`field`][jarp_eqx.field], except
    `trainable`, `bounds` and `transform`.

    Examples:
        >>> class Solver(eqx.Module):
        ...     order: float = jarp.static()
        >>> jax.tree.leaves(Solver(2)), Solver(2) == Solver(2.0)
        ([], False)
    """
    return _marker("static", options)


def auto(**options: Unpack[DataOptions]) -> Any:
    """Declare a field that is data if it holds an array, and metadata otherwise.

    [`is_data`][jarp_eqx.tree.is_data] decides at construction, at assignment and in
    [`replace`][jarp_eqx.replace]. A transform never changes the decision. The options
    are those of [`field`][jarp_eqx.field].

    Examples:
        >>> class Gain(eqx.Module):
        ...     value: Array | str = jarp.auto()
        >>> jax.tree.leaves(Gain(jnp.ones(1))), jax.tree.leaves(Gain("unit"))
        ([Array([1.], dtype=float32)], [])
    """
    return _marker("auto", options)


def field(
    *, static: bool | Literal["auto"] = False, **options: Unpack[DataOptions]
) -> Any:
    """Declare a field in general form, with no conversion to arrays.

    Args:
        static: `True` for metadata, `"auto"` to follow the value, or `False` for
            an ordinary child of the PyTree.
        **options: Those below, and the options of `dataclasses.field`.

    Other Parameters:
        trainable (bool): `False` makes `optimizer`, `parameters`, `ravel`,
            `filter_grad` and `tree.mask` leave out all that the field holds. It does
            not stop gradients.
        bounds (tuple): `(lower, upper)`, each a number, an array that broadcasts to the
            field, or `None`. A concrete value outside them is refused. `parameters`
            keeps to them, and `ravel` hands them to solvers.
        transform (object): Any other constraint, for `parameters`: an object with
            NumPyro's interface, such as `biject_to(constraints.simplex)`.
        converter (Callable): Is applied to each new value first, before `array` and
            `auto` look at the value.
        factory (Callable): A short name for `default_factory`.

    Examples:
        >>> class Grid(eqx.Module):
        ...     shape: tuple[int, ...] = jarp.field(static=True, converter=tuple)
        >>> Grid([2, 3]).shape
        (2, 3)
    """
    if isinstance(static, bool):
        return _marker("static" if static else "plain", options)
    if isinstance(static, str) and static == "auto":
        return _marker("auto", options)
    raise ValueError(f"static={static!r} is not valid; use False, True or 'auto'.")
