"""Transforms and blocks that look inside, or change, traced and compiled code."""

from jarp_eqx.trace._blocks import collect, inject
from jarp_eqx.trace._checkpoint import checkpoint
from jarp_eqx.trace._steering import fold, memoize, override, tag, tagged
from jarp_eqx.trace._transforms import capture, grad, patch

__all__ = [
    "capture",
    "checkpoint",
    "collect",
    "fold",
    "grad",
    "inject",
    "memoize",
    "override",
    "patch",
    "tag",
    "tagged",
]
