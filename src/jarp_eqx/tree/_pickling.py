"""Pickle functions such as `jax.nn.relu`, which pickle cannot find by itself."""

import pkgutil
import sys
from collections.abc import Callable

import equinox as eqx
import jax

_JAX_MODULES = ("jax.nn", "jax.numpy", "jax.lax", "jax.scipy.special")


class _ByName:
    """Unpickles as the object that has this public name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Callable[[str], object], tuple[str]]:
        return pkgutil.resolve_name, (self.name,)


def picklable(value: object) -> object:
    """Give `value` with a stand-in for each function that has another name."""
    if type(value) is tuple or type(value) is list:
        return type(value)(map(picklable, value))
    if type(value) is dict:
        return {key: picklable(item) for key, item in value.items()}
    if isinstance(value, eqx.Module):
        return jax.tree.map(picklable, value)
    if not callable(value) or isinstance(value, type):
        return value
    is_lambda = getattr(value, "__name__", None) == "<lambda>"
    for module in (*_JAX_MODULES, value.__module__) if is_lambda else _JAX_MODULES:
        names = getattr(sys.modules.get(module), "__dict__", {})
        for name, found in list(names.items()):
            if found is value:
                return _ByName(f"{module}:{name}")
    return value
