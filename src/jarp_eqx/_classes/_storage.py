"""How a marked field keeps metadata: in a `Box`, which reading the field opens.

Equinox flattens a module from its `__dict__` and unflattens into it, so JAX sees
the box and a field keeps its role through any transform.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax

from jarp_eqx._internals import inference_mode_wants
from jarp_eqx._partition._arrays import flatten
from jarp_eqx._partition._metadata import (
    EXACT_TYPES,
    Box,
    atoms,
    can_change,
    contents,
    detach,
    fingerprint,
    has_changing_atoms,
    has_same_items,
    is_flat,
    is_hashable,
)
from jarp_eqx._partition._skeleton import module_fields
from jarp_eqx._paths._parts import holds_nodes, parts
from jarp_eqx._text import short

_T = TypeVar("_T")

_raw_attribute = object.__getattribute__


@jax.tree_util.register_static
class MutableBox(Box):
    """A box for metadata that can change in place. Pickles name this class.

    Treedefs and the caches keyed on them share the box, so `value` is a private
    snapshot. Users see `live`, which belongs to the one module that holds it.
    """

    __slots__ = ("contents", "has_changing_atoms", "holder", "is_nested", "live")
    in_use = False  # until there is one, flatten need not look for any

    def __init__(self, live: object) -> None:
        MutableBox.in_use = True
        super().__init__(detach(live))
        self.live, self.is_nested = live, not is_flat(live)
        self.contents = contents(live) if self.is_nested else []
        self.has_changing_atoms = has_changing_atoms(live)
        self.holder: weakref.ref[Any] | None = None

    def is_held_by(self, module: eqx.Module) -> bool:
        if self.holder is None:  # the first to ask is the module it was made for
            self.holder = weakref.ref(module)
        return self.holder() is module

    def is_outdated(self, module: eqx.Module) -> bool:
        """Whether the value that this module shows differs from the snapshot."""
        if self.has_changing_atoms and fingerprint(self.value) != self.key:
            return True
        if not self.is_held_by(module):
            return False
        if self.is_nested:
            return not has_same_items(contents(self.live), self.contents)
        return not has_same_items(self.live, self.value)


def refuse_arrays(metadata: object, subject: str) -> None:
    for leaf in flatten(metadata)[0]:
        if eqx.is_array(leaf):
            raise TypeError(
                f"{subject} is metadata, but holds the array {short(leaf)}. Use "
                "array(), or convert it to Python values with .tolist()."
            )


def box(value: object, subject: str) -> Box:
    """Wrap the value of a field as metadata, if it can be that."""
    if type(value) in EXACT_TYPES or type(value) is float:
        return Box(value)
    try:
        items = list(atoms(value))
    except RecursionError:
        raise RecursionError(f"{subject}: the value contains itself.") from None
    for item in items:
        refuse_arrays(item, subject)
        if not is_hashable(item):
            raise TypeError(
                f"{subject} is metadata, but holds an unhashable "
                f"{type(item).__name__}, whose changes could not be noticed. Use a "
                "tuple, list, dict, set or dataclass, or give the class a __hash__."
            )
    return MutableBox(value) if can_change(value) else Box(value)


def copy_with(module: _T, values: Mapping[str, object]) -> _T:
    """Copy a module with these values stored as they are, and run none of its code."""
    fields = module_fields(type(module))
    # Cached properties stay behind, since they were computed from the old values.
    state = {k: v for k, v in vars(module).items() if k in fields or k.startswith("__")}
    new = object.__new__(type(module))
    vars(new).update(state, **values)
    return new


def _hold(module: eqx.Module, name: str, live: object) -> None:
    stored = box(live, f"{type(module).__name__}.{name}")
    if isinstance(stored, MutableBox):
        stored.holder = weakref.ref(module)
    _raw_attribute(module, "__dict__")[name] = stored


def _notice_changes(module: eqx.Module, state: dict[str, object]) -> None:
    """Give a new box to each value that was changed in place."""
    for name, stored in list(state.items()):
        if type(stored) is MutableBox and stored.is_outdated(module):
            _hold(module, name, _open(module, name, stored))


def _open(module: eqx.Module, name: str, stored: MutableBox) -> object:
    """Give the module's own value. One that unflatten made gets a copy first."""
    if stored.is_held_by(module):
        return stored.live
    live = detach(stored.value)
    _hold(module, name, live)
    return live


def open_boxes_on_read(
    owner: type, before_post_init: Callable[[eqx.Module], None]
) -> None:
    """Give `owner` a `__getattribute__` that hides the boxes, unless it has one."""
    if hasattr(owner.__getattribute__, "written_by_user"):
        return
    own = vars(owner).get("__getattribute__")

    def run_post_init(self: Any, method: Any, /, *args: Any, **kwargs: Any) -> None:
        before_post_init(self)
        return method(*args, **kwargs)

    def __getattribute__(self: Any, name: str) -> Any:
        if name == "__dict__":  # flatten starts here
            state = _raw_attribute(self, name)
            if MutableBox.in_use and MutableBox in map(type, state.values()):
                _notice_changes(self, state)
            return state
        if name == "inference":
            _refuse_unreachable_flags(self, inference_mode_wants())
        value = own(self, name) if own else super(owner, self).__getattribute__(name)
        if type(value) is Box:
            return value.value
        if type(value) is MutableBox:
            return _open(self, name, value)
        if name == "__reduce_ex__":  # copy and pickle start here
            _notice_changes(self, _raw_attribute(self, "__dict__"))
        elif name == "__post_init__":
            return functools.partial(run_post_init, self, value)
        return value

    __getattribute__.written_by_user = own  # pyright: ignore[reportFunctionMemberAccess]
    owner.__getattribute__ = __getattribute__  # pyright: ignore[reportAttributeAccessIssue]


def _refuse_unreachable_flags(module: eqx.Module, wanted: bool | None) -> None:
    """Raise if `equinox.nn.inference_mode` would leave a flag here as it was.

    It edits leaves, and cannot be made to edit anything else. But it asks every node
    for its `inference`, which gives a marked module the chance to refuse. `wanted` is
    the value that it is setting, or `None` if someone else is asking.
    """
    if wanted is None:
        return
    all_parts = parts(module, opens=holds_nodes)
    for part in all_parts:
        if part.name != "inference" or not part.in_metadata:
            continue
        is_dict_item = isinstance(all_parts[part.parent].value, dict)
        if is_dict_item or type(part.value) is not bool:
            continue
        # Equinox fails on the module's own flag even if that has the wanted value.
        if part.value != wanted or part.parent == 0:
            raise ValueError(
                f"inference_mode cannot switch {type(module).__name__}.{part.path}, "
                "since a static() or auto() field holds it. Use "
                f'jarp.replace(model, {{"**.inference": {wanted}}}), which reaches '
                "every flag."
            )
