"""The field markers: `array`, `static`, `auto` and `field`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp

from jarp_eqx._classes._storage import box, open_boxes_on_read
from jarp_eqx.tree._bridge import flatten_in_order
from jarp_eqx.tree._data import flatten, is_data, is_number_list, to_host_array
from jarp_eqx.tree._declared import Declared, Role
from jarp_eqx.tree._metadata import detach
from jarp_eqx.tree._walk import join, path_text


class FieldOptions(TypedDict, total=False):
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


def _to_array(value: Any, subject: str) -> Any:
    if isinstance(value, jax.Array):
        weak = getattr(value, "weak_type", False)
        return jax.lax.convert_element_type(value, value.dtype) if weak else value
    if isinstance(value, jax.ShapeDtypeStruct):
        return value
    return jnp.asarray(to_host_array(value, subject))


def _to_arrays(value: Any, subject: str) -> Any:
    if not jax.tree_util.is_tree_node(type(value)):
        return _to_array(value, subject)
    flatten(value)  # refuses a cycle
    # optree, unlike `jax.tree.map`, keeps the order of dicts.
    _, spec, _ = flatten_in_order(value, is_number_list)
    return spec.unflatten(
        _to_array(leaf, join(subject, path_text(keys)) if keys else subject)
        for keys, leaf in jax.tree.leaves_with_path(value, is_number_list)
    )


@dataclasses.dataclass(eq=False)
class Converter(Declared):
    """Runs the user's converter, then gives the value its role."""

    own: Callable[[Any], Any] | None
    subject: str = "field"

    def __call__(self, value: Any) -> Any:
        if self.own is not None:
            value = self.own(value)
        if self.role == "array":
            return _to_arrays(value, self.subject)
        if self.role == "plain" or (self.role == "auto" and is_data(value)):
            return value
        return box(value, self.subject)


def _convert_arrays_early(module: Any) -> None:
    """Let `__post_init__` compute with arrays: Equinox converts only after it."""
    state = vars(module)
    for field in dataclasses.fields(module):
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


def support_markers(owner: type) -> None:
    open_boxes_on_read(owner, before_post_init=_convert_arrays_early)


class Marker(dataclasses.Field):
    """A dataclass field that prepares the class it is declared in."""

    __slots__ = ()

    def __set_name__(self, owner: type, name: str) -> None:
        self.metadata["converter"].subject = f"{owner.__name__}.{name}"
        support_markers(owner)


def _marker(role: Role, options: FieldOptions) -> Any:
    if unknown := options.keys() - FieldOptions.__annotations__.keys():
        raise TypeError(
            f"Unknown field option {min(unknown)!r}; "
            f"the options are {', '.join(FieldOptions.__annotations__)}."
        )
    if len(given := options.keys() & {"default", "default_factory", "factory"}) > 1:
        raise ValueError(f"Give only one of {' and '.join(sorted(given))}.")
    rest: dict[str, Any] = {**options, "metadata": options.get("metadata") or {}}
    if "factory" in rest:
        rest["default_factory"] = rest.pop("factory")
    elif "default" in rest and type(rest["default"]).__hash__ is None:
        # Dataclasses refuse such a default, for instances would share it.
        rest["default_factory"] = functools.partial(detach, rest.pop("default"))
    converter = Converter(role, rest.pop("converter", None))
    plain = eqx.field(converter=converter, static=role == "static", **rest)
    marker = Marker.__new__(Marker)
    for slot in dataclasses.Field.__slots__:  # pyright: ignore[reportAttributeAccessIssue]
        setattr(marker, slot, getattr(plain, slot))
    return marker


def array(**options: Unpack[FieldOptions]) -> Any:
    """Declare a field that is always data.

    A number, a NumPy array or a nested list of numbers becomes one JAX array that
    is not weakly typed. `None` and `jax.ShapeDtypeStruct` pass. Any other PyTree
    keeps its structure and has its leaves converted. The options are those of
    [`field`][jarp_eqx.field].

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
    [`field`][jarp_eqx.field].

    Examples:
        >>> class Solver(eqx.Module):
        ...     order: float = jarp.static()
        >>> jax.tree.leaves(Solver(2)), Solver(2) == Solver(2.0)
        ([], False)
    """
    return _marker("static", options)


def auto(**options: Unpack[FieldOptions]) -> Any:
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
    *, static: bool | Literal["auto"] = False, **options: Unpack[FieldOptions]
) -> Any:
    """Declare a field in general form, with no conversion to arrays.

    Args:
        static: `True` for metadata, `"auto"` to follow the value, or `False` for
            an ordinary child of the PyTree.
        **options: `converter`, which sees each value before its role is decided;
            `factory`, a short name for `default_factory`; and the options of
            `dataclasses.field`.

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
