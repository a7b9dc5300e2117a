"""Declare once which parts of a JAX PyTree are arrays and which are metadata."""

from equinox import Partial as partial
from equinox import (
    filter_checkpoint,
    filter_eval_shape,
    filter_hessian,
    filter_jacfwd,
    filter_jacrev,
    filter_jvp,
    filter_make_jaxpr,
    filter_vjp,
    filter_vmap,
)

from jarp_eqx import _pickled_names as _pickled_names
from jarp_eqx import lax, trace, tree
from jarp_eqx._classes._decorators import define, frozen, frozen_static
from jarp_eqx._classes._derived import derived
from jarp_eqx._classes._fields import array, auto, field, static
from jarp_eqx._classes._module import Module
from jarp_eqx._classes._replace import replace
from jarp_eqx._fitting._fit import fit
from jarp_eqx._fitting._result import Uncertainty
from jarp_eqx._fitting._uncertainty import uncertainty
from jarp_eqx._options import options, set_options
from jarp_eqx._parameters._builder import Builder
from jarp_eqx._parameters._optimizer import optimizer
from jarp_eqx._parameters._parameters import parameters
from jarp_eqx._ravel._ravel import ravel
from jarp_eqx._ravel._structure import Structure
from jarp_eqx._saving._state_dict import load_state_dict, state_dict
from jarp_eqx._transforms._fallback import FallbackWarning
from jarp_eqx._transforms._filtered import filtered
from jarp_eqx._transforms._grad import filter_grad, filter_value_and_grad
from jarp_eqx._transforms._jit import fallback_jit, filter_jit
from jarp_eqx._typecheck import Batch, typed
from jarp_eqx.lax import cond, first_true_index, fori_loop, switch, while_loop
from jarp_eqx.trace._composite import composite

__version__ = "0.3.0"

__all__ = [
    "Batch",
    "Builder",
    "FallbackWarning",
    "Module",
    "Structure",
    "Uncertainty",
    "array",
    "auto",
    "composite",
    "cond",
    "define",
    "derived",
    "fallback_jit",
    "field",
    "filter_checkpoint",
    "filter_eval_shape",
    "filter_grad",
    "filter_hessian",
    "filter_jacfwd",
    "filter_jacrev",
    "filter_jit",
    "filter_jvp",
    "filter_make_jaxpr",
    "filter_value_and_grad",
    "filter_vjp",
    "filter_vmap",
    "filtered",
    "first_true_index",
    "fit",
    "fori_loop",
    "frozen",
    "frozen_static",
    "lax",
    "load_state_dict",
    "optimizer",
    "options",
    "parameters",
    "partial",
    "ravel",
    "replace",
    "set_options",
    "state_dict",
    "static",
    "switch",
    "trace",
    "tree",
    "typed",
    "uncertainty",
    "while_loop",
]
