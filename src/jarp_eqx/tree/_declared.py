"""What a marker says about its field. It lives on the class, not in the tree."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Literal

from jarp_eqx.tree._bounds import Bounds

Role = Literal["array", "static", "auto", "plain"]


@dataclasses.dataclass(eq=False)
class Declared:
    """The base of a marker's converter, which is how a dataclass field carries it."""

    role: Role
    trainable: bool = True
    bounds: Bounds | None = None


@functools.lru_cache(maxsize=1024)
def declared_by(cls: type) -> Mapping[str, Declared]:
    """The marked fields of a class, by name."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    converters = {field.name: field.metadata.get("converter") for field in fields}
    return {name: c for name, c in converters.items() if isinstance(c, Declared)}


@functools.lru_cache(maxsize=1024)
def fixes_or_bounds(cls: type) -> bool:
    """Whether a class has such a field. Without any, a tree needs no walk."""
    return any(not d.trainable or d.bounds for d in declared_by(cls).values())
