"""The record of a tree's static values, which a state dict keeps under one key.

It is stored data: JSON as an array of bytes, `{digest of the path: text of the value}`.
A file may be shared, so strings appear in it only as digests. Paths are relative to the
record's own key, so that a prefix on every key moves them all.
"""

import dataclasses
import enum
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.tree_util import is_tree_node

from jarp_eqx._partition._arrays import NUMBERS
from jarp_eqx._partition._metadata import is_flat
from jarp_eqx._paths._parts import child_path
from jarp_eqx._text import short

RECORD_KEY = "__static__"
LENGTH = "length"  # the ending of the path under which a list's length is kept

_NOT_PLAIN = "?"  # a function, say, which nothing identifies from one run to the next
_LONGEST_TEXT = 60
# An entry that no digest can be. A record without it may be of a tree whose numbers
# `eqx.filter` had taken out, since `None` was not always recorded.
_HAS_EVERY_NUMBER = "has every number"


def _digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def _text(value: Any, skips_modules: bool = True) -> str:
    """A text that is the same in every process exactly for the same plain value.

    The fields of a module have entries of their own, except inside a plain dataclass.
    """
    if isinstance(value, np.generic):
        value = value.item()
    cls = type(value)
    if value is None or cls in NUMBERS:
        return repr(value)
    if isinstance(value, enum.Enum):
        return _digest(str(value.name))
    if isinstance(value, str):
        return _digest(value)
    is_long = is_flat(value)  # as a vocabulary is, which must take no call for a word
    write = repr if is_long else lambda item: _text(item, skips_modules)
    if isinstance(value, dict):
        items = [*map(write, value), *map(write, value.values())]
    elif isinstance(value, set | frozenset):
        items = sorted(map(write, value))
    elif isinstance(value, tuple | list):
        items = list(map(write, value))
    elif dataclasses.is_dataclass(cls) and not (skips_modules and is_tree_node(cls)):
        fields = [x for x in dataclasses.fields(value) if x.compare and x.repr]
        items = [_text(getattr(value, x.name, None), False) for x in fields]
    else:
        return _NOT_PLAIN
    text = f"({', '.join(items)})"
    is_shown = isinstance(value, tuple | list) and not is_long
    return text if is_shown and len(text) <= _LONGEST_TEXT else _digest(text)


def is_plain(value: object) -> bool:
    return _text(value) != _NOT_PLAIN


def write_record(values: Mapping[str, object]) -> np.ndarray:
    """The record of these static values, given by path."""
    entries = {_digest(path): _text(value) for path, value in values.items()}
    entries[_HAS_EVERY_NUMBER] = "True"
    return np.frombuffer(json.dumps(entries).encode(), np.uint8).copy()


def static_differs(value: object, saved: str) -> str:
    was = "another" if "#" in saved or _NOT_PLAIN in saved else saved
    text = f"the static value is {short(value)}, but was {was} when saved"
    if saved == "None":
        text += ". If eqx.filter left that None, filter this tree in the same way"
    return text


def _entries(array: Any) -> dict[str, str] | None:
    try:
        return dict(json.loads(np.asarray(array).astype(np.uint8).tobytes()))
    except (TypeError, ValueError):  # as for a tracer, or after arithmetic on it
        return None


def has_every_number(array: Any) -> bool:
    """Whether the state with this record has a key for each number of its tree."""
    return _HAS_EVERY_NUMBER in (_entries(array) or ())


def compare_record(
    key: str, array: Any, values: Mapping[str, object]
) -> dict[str, str]:
    """Say how these static values differ from the record under `key`, by path.

    A field that only one side has is no difference, so that a class can gain one.
    """
    if (entries := _entries(array)) is None:
        return {
            key: "this record of static values is traced or damaged. Load outside jit, "
            "or exclude this key to load without comparing them"
        }
    prefix, problems = key.removesuffix(RECORD_KEY), {}
    for path, value in values.items():
        if not path.startswith(prefix):
            continue
        relative = path.removeprefix(prefix)
        saved = entries.get(_digest(relative))
        is_single = value is None or isinstance(value, (*NUMBERS, str, enum.Enum))
        if is_single and _digest(child_path(relative, LENGTH)) in entries:
            saved = "a list"
        if saved is not None and saved != _text(value):
            problems[path] = static_differs(value, saved)
    return problems
