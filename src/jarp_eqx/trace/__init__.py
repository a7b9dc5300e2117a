"""Transforms and blocks that look inside, or change, traced and compiled code."""

from jarp_eqx.trace._checkpoint import checkpoint, collect, inject
from jarp_eqx.trace._fold import fold
from jarp_eqx.trace._memoize import memoize
from jarp_eqx.trace._override import override
from jarp_eqx.trace._pure import capture, grad, patch
from jarp_eqx.trace._tag import tag, tagged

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
