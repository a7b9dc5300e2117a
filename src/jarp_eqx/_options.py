"""The options, their environment variables, and the two ways to change them."""

import contextlib
import contextvars
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypedDict, Unpack


class Options(TypedDict, total=False):
    """The options as keywords, for type checkers."""

    typecheck: bool
    fallback: Literal["warn", "silent", "raise"]
    explain_retrace: bool


# The first choice is the default.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "typecheck": (True, False),
    "fallback": ("warn", "silent", "raise"),
    "explain_retrace": (False, True),
}
_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


def _from_environment(name: str) -> Any:
    variable, choices = f"JARP_{name.upper()}", _CHOICES[name]
    text = os.environ.get(variable, "").strip()
    if not text:
        return choices[0]
    words: Mapping[str, Any]
    words = _SWITCH_WORDS if True in choices else {word: word for word in choices}
    if text.lower() not in words:
        raise ValueError(f"{variable}={text!r} is not valid; use {', '.join(words)}.")
    return words[text.lower()]


_defaults = {name: _from_environment(name) for name in _CHOICES}
_overrides: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar(
    "jarp_eqx.options"
)


def option(name: str) -> Any:
    """Return the value that an option has here and now."""
    return _overrides.get(_defaults).get(name, _defaults[name])


def _validate(changes: Mapping[str, Any]) -> None:
    for name, value in changes.items():
        if name not in _CHOICES:
            raise TypeError(
                f"Unknown option {name!r}; the options are {', '.join(_CHOICES)}."
            )
        choices = _CHOICES[name]
        if not isinstance(value, type(choices[0])) or value not in choices:
            raise ValueError(
                f"{name}={value!r} is not valid; use {', '.join(map(repr, choices))}."
            )


def set_options(**changes: Unpack[Options]) -> None:
    """Change options for the whole process.

    An enclosing [`options`][jarp_eqx.options] block, which lists them, still wins.

    Examples:
        >>> jarp.set_options(fallback="raise")
        >>> jarp.set_options(fallback="warn")
    """
    _validate(changes)
    _defaults.update(changes)


@contextlib.contextmanager
def options(**changes: Unpack[Options]) -> Iterator[None]:
    """Change options inside a `with` block, for this thread or async task only.

    Each option starts from the environment variable `JARP_<NAME>`, if that is set.

    Other Parameters:
        typecheck (bool): Whether annotations are checked. On by default.
        fallback (str): What to do when JAX cannot trace a callback. `"warn"`, the
            default, runs it in Python with a warning, and `"silent"` without one.
            `"raise"` raises the error. Under `"raise"`, `filter_jit` and the loops
            trace again, so that they find a fallback in a program that they compiled
            before. A plain `jax.jit` does not.
        explain_retrace (bool): Whether to log why a function is traced again.
            Off by default.

    Examples:
        >>> @jarp.typed
        ... def double(x: int):
        ...     return 2 * x
        >>> with jarp.options(typecheck=False):
        ...     double("a")
        'aa'
    """
    _validate(changes)
    token = _overrides.set({**_overrides.get({}), **changes})
    try:
        yield
    finally:
        _overrides.reset(token)
