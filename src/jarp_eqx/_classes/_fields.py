"""The field markers: `array`, `static`, `auto` and `field`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._classes._replace import check_new_module
from jarp_eqx._classes._storage import box, open_boxes_on_read
from jarp_eqx._core._arrays import (
    flatten,
    is_data,
    is_number_list,
    kind_rank,
    lost_in_cast,
    to_host_array,
)
from jarp_eqx._core._bounds import Bounds, BoundsLike, Transform, parse_transform
from jarp_eqx._core._dict_order import flatten_in_order
from jarp_eqx._core._metadata import detach
from jarp_eqx._core._paths import Declared, Role, below, declared_by
from jarp_eqx._internals import warn
from jarp_eqx._typecheck import annotations_of, inexact_kind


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
    """Those, and the options of a field that may hold arrays."""

    trainable: bool
    bounds: BoundsLike | None
    transform: Transform | None


_CONSTRAINTS = "trainable", "bounds", "transform"


_WantedKind = Callable[[], type[float | complex] | None]


def _widened(value: Any, kind: type[float | complex]) -> object:
    """A Python number or NumPy array as floats or complex ones, if none is lost."""
    if type(value) in (int, float):
        return kind(value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    dtype = jax.dtypes.canonicalize_dtype(kind)
    if not 1 <= kind_rank(value.dtype) < kind_rank(dtype):
        return value
    is_lost = lost_in_cast(np.asarray(value), dtype, may_round=False).any()
    return value if is_lost else value.astype(dtype)


def _to_array(
    value: object, subject: str, wanted_kind: _WantedKind
) -> jax.Array | jax.ShapeDtypeStruct:
    if isinstance(value, jax.Array):
        weak = getattr(value, "weak_type", False)
        return jax.lax.convert_element_type(value, value.dtype) if weak else value
    if isinstance(value, jax.ShapeDtypeStruct):
        return value
    if kind := wanted_kind():
        value = jax.tree.map(functools.partial(_widened, kind=kind), value)
    return jnp.asarray(to_host_array(value, subject))


def _to_arrays(value: PyTree, subject: str, wanted_kind: _WantedKind) -> PyTree:
    if not jax.tree_util.is_tree_node(type(value)):
        return _to_array(value, subject, wanted_kind)
    flatten(value)  # refuses a cycle
    # optree, unlike `jax.tree.map`, keeps the order of dicts.
    return flatten_in_order(value, is_number_list)[1].unflatten(
        _to_array(leaf, below(subject, keys), wanted_kind)
        for keys, leaf in jax.tree.leaves_with_path(value, is_number_list)
    )


@dataclasses.dataclass(eq=False)
class Converter(Declared):
    """Runs the user's converter, and gives the value its role."""

    own: Callable[[Any], object] | None = None
    subject: str = "field"
    # Asked at the first conversion, when the names in the field's annotation exist.
    wanted_kind: _WantedKind = lambda: None

    def __call__(self, value: Any) -> Any:
        if self.own is not None:
            value = self.own(value)
        if self.role == "array" and self.bounds is None:
            value = _to_arrays(value, self.subject, self.wanted_kind)
        elif self.role == "array":
            # Under jit a number would become a tracer, whose bounds cannot be checked.
            with jax.ensure_compile_time_eval():
                value = _to_arrays(value, self.subject, self.wanted_kind)
        if self.role == "static" or (self.role == "auto" and not is_data(value)):
            return box(value, self.subject)
        return value


def _convert_arrays_early(module: eqx.Module) -> None:
    """Let `__post_init__` compute with arrays: Equinox converts only after it."""
    state = vars(module)
    for field in dataclasses.fields(module):  # pyright: ignore[reportArgumentType]
        convert = field.metadata.get("converter")
        if not isinstance(convert, Converter) or field.name not in state:
            continue
        # A user's converter must run just once, so its field has to wait.
        if convert.role == "array" and convert.own is None:
            # What cannot be converted yet, `__post_init__` may still replace.
            with (
                contextlib.suppress(TypeError, ValueError),
                jax.ensure_compile_time_eval(),
            ):
                state[field.name] = convert(state[field.name])


def add_checks(owner: type) -> None:
    """Let our checks run before a class's `__check_init__`, unless they do already.

    Equinox calls that of each base after converting, the most derived first.
    """
    own = vars(owner).get("__check_init__")
    if hasattr(own, "written_by_user"):
        return

    def __check_init__(self: eqx.Module) -> None:
        if _most_derived_with_checks(type(self)) is owner:
            check_new_module(self)
        if own is not None:
            own(self)

    __check_init__.written_by_user = own  # pyright: ignore[reportFunctionMemberAccess]
    owner.__check_init__ = __check_init__  # pyright: ignore[reportAttributeAccessIssue]


def _most_derived_with_checks(cls: type) -> type | None:
    checks = ((base, vars(base).get("__check_init__")) for base in cls.__mro__)
    return next((base for base, x in checks if hasattr(x, "written_by_user")), None)


def _warn_of_lost_options(cls: type) -> None:
    """A field that is declared again keeps none of its options, as in any dataclass."""
    for name in annotations_of(cls):
        bases = (
            b for b in cls.__mro__[1:] if name in getattr(b, "__dataclass_fields__", ())
        )
        if (before := declared_by(next(bases, object)).get(name)) is None:
            continue
        new = vars(cls).get(name)
        written = new.options if isinstance(new, Marker) else {}
        lost = {}
        if not before.trainable and "trainable" not in written:
            lost["trainable=False"] = "trainable=True"
        if written.keys().isdisjoint({"bounds", "transform"}):
            for option in ("bounds", "transform"):
                if getattr(before, option) is not None:
                    lost[option] = f"{option}=None"
        if lost and not getattr(new, "metadata", {}).get("static"):
            warn(
                f"{cls.__name__}.{name} is declared again, and so loses its "
                f"{' and '.join(lost)}. Repeat that in its marker, or write "
                f"{', '.join(lost.values())} there if this is meant."
            )


def _watch_subclasses(owner: Any) -> None:
    """Give `owner` an `__init_subclass__` that warns, unless it has or inherits one."""
    if any(
        hasattr(vars(b).get("__init_subclass__"), "replaces") for b in owner.__mro__
    ):
        return
    own = vars(owner).get("__init_subclass__")

    def __init_subclass__(cls: Any, **kwargs: object) -> None:
        if own is None:
            super(owner, cls).__init_subclass__(**kwargs)
        else:
            own.__get__(None, cls)(**kwargs)
        if "__jarp_has_warned__" not in vars(cls):  # a decorator builds it once more
            cls.__jarp_has_warned__ = True
            _warn_of_lost_options(cls)

    owner.__init_subclass__ = hook = classmethod(__init_subclass__)
    hook.replaces = own  # pyright: ignore[reportAttributeAccessIssue]


def support_markers(owner: type) -> None:
    open_boxes_on_read(owner, before_post_init=_convert_arrays_early)


class Marker(dataclasses.Field):
    """A dataclass field that prepares the class it is declared in."""

    __slots__ = ("options",)
    options: DataOptions  # as they were written

    def __set_name__(self, owner: type, name: str) -> None:
        converter: Converter = self.metadata["converter"]
        converter.subject = f"{owner.__name__}.{name}"
        converter.wanted_kind = functools.cache(lambda: inexact_kind(owner, name))
        support_markers(owner)
        if self.options.get("bounds") is not None:
            add_checks(owner)
        if not self.options.keys().isdisjoint(_CONSTRAINTS):
            _watch_subclasses(owner)

    def __setattr__(self, attribute: str, value: object) -> None:
        # `dataclasses` names the field just after `__set_name__`, whose own errors
        # Python 3.11 would hide behind a `RuntimeError`.
        is_named = attribute == "name" and hasattr(self, "metadata")  # else a bare copy
        if is_named:
            self._read_constraints(self.metadata["converter"])
        super().__setattr__(attribute, value)

    def _read_constraints(self, converter: Converter) -> None:
        bounds, transform = self.options.get("bounds"), self.options.get("transform")
        if bounds is not None and transform is not None:
            raise ValueError(
                f"{converter.subject} has both bounds and a transform. Drop one, or "
                "use a transform that keeps the bounds."
            )
        if bounds is not None:
            converter.bounds = Bounds.parse(bounds, converter.subject)
        if transform is not None:
            converter.transform = parse_transform(transform, converter.subject)


def _marker(role: Role, options: DataOptions) -> Any:
    known = (FieldOptions if role == "static" else DataOptions).__annotations__
    if unknown := options.keys() - known.keys():
        raise TypeError(
            f"Unknown {'static ' * (role == 'static')}field option {min(unknown)!r}; "
            f"the options are {', '.join(known)}."
        )
    if not isinstance(trainable := options.get("trainable", True), bool):
        raise TypeError(f"trainable={trainable!r} is not valid; use True or False.")
    if len(given := options.keys() & {"default", "default_factory", "factory"}) > 1:
        raise ValueError(f"Give only one of {' and '.join(sorted(given))}.")
    rest: dict[str, Any] = {**options, "metadata": options.get("metadata") or {}}
    if "factory" in rest:
        rest["default_factory"] = rest.pop("factory")
    elif "default" in rest and type(rest["default"]).__hash__ is None:
        # Dataclasses refuse such a default, for instances would share it.
        rest["default_factory"] = functools.partial(detach, rest.pop("default"))
    for name in _CONSTRAINTS:
        rest.pop(name, None)
    converter = Converter(role, trainable, own=rest.pop("converter", None))
    plain = eqx.field(converter=converter, static=role == "static", **rest)
    marker = Marker.__new__(Marker)
    marker.options = options
    for slot in dataclasses.Field.__slots__:  # pyright: ignore[reportAttributeAccessIssue]
        setattr(marker, slot, getattr(plain, slot))
    return marker


def array(**options: Unpack[DataOptions]) -> Any:
    """Declare a field that is always data.

    A number, a NumPy array or a nested list of numbers becomes one JAX array that
    is not weakly typed. `None` and `jax.ShapeDtypeStruct` pass. Any other PyTree
    keeps its structure and has its leaves converted. Python numbers and NumPy arrays
    become floats, or complex, if the annotation asks for that and no value is lost. The
    options are those of [`field`][jarp_eqx.field].

    Examples:
        >>> class Spring(eqx.Module):
        ...     stiffness: Array = jarp.array(default=[1.0, 2.0])
        >>> Spring().stiffness
        Array([1., 2.], dtype=float32)
    """
    return _marker("array", options)


def static(**options: Unpack[FieldOptions]) -> Any:
    """Declare a field that is always metadata, compared by type and value.

    An array anywhere in the value is refused. The options are those of
    [`field`][jarp_eqx.field], less `trainable`, `bounds` and `transform`.

    Examples:
        >>> class Solver(eqx.Module):
        ...     order: float = jarp.static()
        >>> jax.tree.leaves(Solver(2)), Solver(2) == Solver(2.0)
        ([], False)
    """
    return _marker("static", {**options})


def auto(**options: Unpack[DataOptions]) -> Any:
    """Declare a field that is data or metadata, as its value is.

    [`is_data`][jarp_eqx.tree.is_data] decides at construction, assignment and
    [`replace`][jarp_eqx.replace]; transforms keep the role. The options are those
    of [`field`][jarp_eqx.field].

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
        trainable (bool): `False` keeps all that the field holds out of `parameters`,
            `ravel`, `filter_grad` and `tree.mask`. Reading it stops no gradient.
        bounds (tuple): `(lower, upper)`, each a number, an array that broadcasts to the
            field, or `None`. A concrete value outside them is refused. `parameters`
            keeps to them, and `ravel` hands them to solvers.
        transform (object): Any other constraint, for `parameters`: an object with
            NumPyro's interface, such as `biject_to(constraints.simplex)`.
        converter (Callable): Sees each value before its role is decided.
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
