"""The field markers: `array`, `static`, `auto` and `field`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict, Unpack

import equinox as eqx

from jarp_eqx._classes._checks import add_checks
from jarp_eqx._classes._conversion import Converter, convert_arrays_early
from jarp_eqx._classes._storage import open_boxes_on_read
from jarp_eqx._constraints._bounds import Bounds, BoundsLike, Transform, parse_transform
from jarp_eqx._partition._metadata import detach
from jarp_eqx._paths._parts import Role, hidden_fields
from jarp_eqx._typecheck import array_hint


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


class Marker(dataclasses.Field):
    """A dataclass field that prepares the class that it is declared in.

    A plain `equinox.Module` knows nothing of markers, so each one adds the methods that
    it needs to its class.

    Attributes:
        constraints: Its `trainable`, `bounds` and `transform`, as they were written.
    """

    __slots__ = ("constraints",)

    def __init__(self, plain: Any, constraints: Mapping[str, Any]) -> None:
        self.constraints = constraints
        for slot in dataclasses.Field.__slots__:  # pyright: ignore[reportAttributeAccessIssue]
            setattr(self, slot, getattr(plain, slot))

    def __set_name__(self, owner: type, name: str) -> None:
        converter: Converter = self.metadata["converter"]
        converter.subject = f"{owner.__name__}.{name}"
        if any(name in hidden_fields(base) for base in owner.__bases__):
            self.repr = False
        converter.is_hidden = not self.repr
        converter.read_hint = functools.cache(lambda: array_hint(owner, name))
        open_boxes_on_read(owner, before_post_init=convert_arrays_early)
        if self.constraints:
            add_checks(owner)

    def __setattr__(self, attribute: str, value: object) -> None:
        # `dataclasses` names a field once the class exists. An error here can name the
        # field, and unlike one in `__set_name__`, Python 3.11 does not wrap it.
        if attribute == "name" and hasattr(self, "metadata"):  # not while it is made
            _declare_constraints(self.metadata["converter"], self.constraints)
        super().__setattr__(attribute, value)

    def __hash__(self) -> int:
        # No class hears of a marker in an annotation. But `Annotated` hashes its
        # arguments for a cache, and lets any error through but a `TypeError`.
        if self.name is None:
            raise ValueError(
                "A marker has no effect in an annotation. It goes after the "
                "equals sign, as in `x: Array = jarp.array(trainable=False)`."
            )
        return id(self)


def _declare_constraints(converter: Converter, given: Mapping[str, Any]) -> None:
    bounds, transform = given.get("bounds"), given.get("transform")
    if bounds is not None and transform is not None:
        raise ValueError(
            f"{converter.subject} has both bounds and a transform. Drop one, or use a "
            "transform that keeps the bounds."
        )
    converter.trainable = given.get("trainable", True)
    if bounds is not None:
        converter.bounds = Bounds.parse(bounds, converter.subject)
    if transform is not None:
        converter.transform = parse_transform(transform, converter.subject)
    converter.stated = set(given)
    if "bounds" in given or "transform" in given:  # either replaces both of a base's
        converter.stated |= {"bounds", "transform"}


def _marker(role: Role, given: Mapping[str, Any]) -> Any:
    known = (FieldOptions if role == "static" else DataOptions).__annotations__
    if unknown := given.keys() - known.keys():
        kind = "static field" if role == "static" else "field"
        raise TypeError(
            f"Unknown {kind} option {min(unknown)!r}; the options are "
            f"{', '.join(known)}."
        )
    if not isinstance(trainable := given.get("trainable", True), bool):
        raise TypeError(f"trainable={trainable!r} is not valid; use True or False.")
    defaults = [x for x in ("default", "default_factory", "factory") if x in given]
    if len(defaults) > 1:
        raise ValueError(f"Give only one of {' and '.join(defaults)}.")
    options = {**given, "metadata": given.get("metadata") or {}}
    if "factory" in options:
        options["default_factory"] = options.pop("factory")
    elif "default" in options and type(options["default"]).__hash__ is None:
        # Dataclasses refuse such a default, since instances would share it.
        options["default_factory"] = functools.partial(detach, options.pop("default"))
    names = given.keys() & {"trainable", "bounds", "transform"}
    constraints = {name: options.pop(name) for name in names}
    converter = Converter(role, own=options.pop("converter", None))
    plain = eqx.field(converter=converter, static=role == "static", **options)
    return Marker(plain, constraints)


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
