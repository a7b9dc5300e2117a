"""Turn an annotation into a check."""

import collections.abc
import types
import typing
import warnings
from collections.abc import Iterable
from typing import Any

import jaxtyping

from jarp_eqx._typecheck._mismatch import Check, Mismatch

_COLLECTIONS = (
    *(list, tuple, set, frozenset, collections.deque),
    *(collections.abc.Sequence, collections.abc.MutableSequence, collections.abc.Set),
)
_MAPPINGS = (
    *(dict, collections.OrderedDict, collections.defaultdict),
    *(collections.abc.Mapping, collections.abc.MutableMapping),
)


def _accept(value: Any) -> None:
    """The check of an annotation that says nothing, or that cannot be understood."""


def _beartype_check(hint: Any) -> Check:
    # Importing beartype is slow, so it waits for the first check.
    from beartype import BeartypeConf
    from beartype.door import is_bearable
    from beartype.roar import BeartypeException

    conf = BeartypeConf(is_pep484_tower=True)
    try:
        # beartype warns about older spellings of a hint when it first sees them.
        with warnings.catch_warnings(action="ignore"):
            is_bearable(None, hint, conf=conf)
    except BeartypeException:
        return _accept

    def check(value: Any) -> Mismatch | None:
        fits = type(value) is hint or is_bearable(value, hint, conf=conf)
        return None if fits else Mismatch(hint, value)

    return check


def _array_check(hint: Any) -> Check:
    def check(value: Any) -> Mismatch | None:
        reason = hint.__instancecheck_str__(value)
        return Mismatch(hint, value, reason) if reason else None

    return check


def _union_check(hint: Any) -> Check:
    alternatives = [compile_hint(part) for part in typing.get_args(hint)]

    def check(value: Any) -> Mismatch | None:
        closest = Mismatch(hint, value)
        for alternative in alternatives:
            if (mismatch := alternative(value)) is None:
                return None
            if mismatch.path or "size" in mismatch.reason:
                closest = mismatch
        return closest

    return check


def _container_check(hint: Any, origin: type, arguments: tuple[Any, ...]) -> Check:
    """Check every item, where beartype would sample one."""
    is_record = origin is tuple and arguments[-1] is not ...
    checks = [compile_hint(argument) for argument in arguments if argument is not ...]

    def items(value: Any) -> Iterable[tuple[Any, Any, Check]]:
        if origin in _MAPPINGS:
            for key, item in value.items():
                yield key, key, checks[0]
                yield key, item, checks[-1]
        else:
            for index, item in enumerate(value):
                yield index, item, checks[index if is_record else 0]

    def check(value: Any) -> Mismatch | None:
        if not isinstance(value, origin) or (is_record and len(value) != len(checks)):
            return Mismatch(hint, value)
        for key, item, check_item in items(value):
            if mismatch := check_item(item):
                return mismatch._replace(path=f"[{key!r}]{mismatch.path}")
        return None

    return check


def compile_hint(hint: Any) -> Check:
    """Turn a resolved annotation into a function that finds a mismatch."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return _accept
    if origin is None and isinstance(hint, type):
        if issubclass(hint, jaxtyping.AbstractArray):
            return _array_check(hint)
    elif origin in (typing.Union, types.UnionType):
        return _union_check(hint)
    elif origin is typing.Final:
        return compile_hint(arguments[0])
    elif arguments and origin in _COLLECTIONS + _MAPPINGS:
        return _container_check(hint, origin, arguments)
    return _beartype_check(hint)
