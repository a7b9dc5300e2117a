"""Keep `equinox.nn.inference_mode` from passing over a flag that is metadata.

It edits leaves, and cannot be made to edit anything else. But it asks every node for
its `inference`, which gives a marked module the chance to refuse.
"""

import sys

import equinox as eqx

from jarp_eqx.tree._parts import parts


def refuse_hidden_flags(module: eqx.Module) -> None:
    """Raise if `inference_mode` is asking, and would leave a flag here as it was."""
    frame, equinox = sys._getframe(1), eqx.nn.inference_mode
    while frame and frame.f_code.co_name == "__getattribute__":
        frame = frame.f_back
    if frame is None or frame.f_globals is not equinox.__globals__:
        return
    while frame and frame.f_code is not equinox.__code__:
        frame = frame.f_back
    # It asks twice, and the second time the leaves are wrapped; metadata never is.
    wanted = frame.f_locals["value"] if frame else True
    found = parts(module)
    for part in found:
        is_flag = part.name == "inference" and part.in_metadata
        is_flag &= type(part.value) is bool and not isinstance(
            found[part.parent].value, dict
        )
        if is_flag and (part.value != wanted or part.parent == 0):
            raise ValueError(
                f"inference_mode cannot switch {type(module).__name__}.{part.path}, "
                "since a static() or auto() field holds it. Use "
                f'jarp.replace(model, {{"**.inference": {wanted}}}), which reaches '
                "every flag."
            )
