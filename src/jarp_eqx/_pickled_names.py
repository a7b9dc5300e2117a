"""The modules that stored pickles name, but whose classes now live elsewhere.

Pickle finds a class by its module's name in `sys.modules`, so an entry there is enough.
"""

import sys
import types

from jarp_eqx._constraints._maps import WholeTransform
from jarp_eqx._fitting._result import Uncertainty
from jarp_eqx._fitting._stored import Spread, Trials
from jarp_eqx._partition._metadata import Box
from jarp_eqx._paths._rules import DottedKey

_MOVED: dict[str, dict[str, type]] = {
    "tree._metadata": {"Box": Box},
    "_core": {},
    "_core._maps": {"WholeTransform": WholeTransform},
    "_core._rules": {"DottedKey": DottedKey},
    "_uncertainty": {},
    "_uncertainty._result": {"Uncertainty": Uncertainty},
    "_uncertainty._spread": {"Spread": Spread},
    "_uncertainty._trials": {"Trials": Trials},
}


def _register(name: str, classes: dict[str, type]) -> None:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(classes)


for _name, _classes in _MOVED.items():
    _register(f"jarp_eqx.{_name}", _classes)
