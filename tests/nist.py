"""NIST's 27 problems in nonlinear regression.

`nist.json` has the data, the two starts, the certified values, their standard
deviations and the residual standard deviation, from the NIST/ITL Statistical Reference
Datasets (StRD). It was converted from the copy of those files in lmfit's source
distribution.
"""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.numpy import arctan, cos, exp, pi, sin

PROBLEMS = json.loads(Path(__file__).with_name("nist.json").read_text())


def saturation(x, a, k):
    return a * (1 - exp(-k * x))


def chwirut(x, k, a, b):
    return exp(-k * x) / (a + b * x)


def gauss(x, a, k, *peaks):
    lines = (h * exp(-((x - c) ** 2) / w**2) for h, c, w in (peaks[:3], peaks[3:]))
    return a * exp(-k * x) + sum(lines)


def rational(x, *b):
    terms = len(b) // 2 + 1
    above, below = b[:terms], (1, *b[terms:])
    above, below = (sum(c * x**i for i, c in enumerate(p)) for p in (above, below))
    return above / below


def decays(x, *b):
    return sum(a * exp(-k * x) for a, k in zip(b[::2], b[1::2], strict=True))


def enso(x, mean, *b):
    cycles = (12, *b[:2]), b[2:5], b[5:]
    return mean + sum(
        c * cos(2 * pi * x / p) + s * sin(2 * pi * x / p) for p, c, s in cycles
    )


MODELS = {
    "Bennett5": lambda x, a, b, c: a * (b + x) ** (-1 / c),
    "DanWood": lambda x, a, b: a * x**b,
    "ENSO": enso,
    "Eckerle4": lambda x, a, w, c: a / w * exp(-0.5 * ((x - c) / w) ** 2),
    "MGH09": lambda x, a, b, c, d: a * (x**2 + x * b) / (x**2 + x * c + d),
    "MGH10": lambda x, a, b, c: a * exp(b / (x + c)),
    "MGH17": lambda x, a, b, c, k, m: a + b * exp(-x * k) + c * exp(-x * m),
    "Misra1b": lambda x, a, b: a * (1 - (1 + b * x / 2) ** -2),
    "Misra1c": lambda x, a, b: a * (1 - (1 + 2 * b * x) ** -0.5),
    "Misra1d": lambda x, a, b: a * b * x / (1 + b * x),
    "Nelson": lambda x, a, b, c: a - b * x[0] * exp(-c * x[1]),
    "Rat42": lambda x, a, b, c: a / (1 + exp(b - c * x)),
    "Rat43": lambda x, a, b, c, d: a / (1 + exp(b - c * x)) ** (1 / d),
    "Roszman1": lambda x, a, b, c, d: a - b * x - arctan(c / (x - d)) / pi,
    **dict.fromkeys(["BoxBOD", "Misra1a"], saturation),
    **dict.fromkeys(["Chwirut1", "Chwirut2"], chwirut),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], gauss),
    **dict.fromkeys(["Hahn1", "Kirby2", "Thurber"], rational),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], decays),
}


def residuals_of(name):
    problem = PROBLEMS[name]
    y = np.log(problem["y"]) if name == "Nelson" else problem["y"]
    x, y = jnp.array(problem["x"], float), jnp.array(y, float)
    return lambda b: (MODELS[name](x, *b) - y) / problem["noise"]


def reaches_the_optimum(fit, problem):
    """Converged, with each value off by a tenth of its error or 0.1% at most."""
    allowed = np.maximum(
        np.divide(problem["stderr"], 10), np.abs(problem["values"]) / 1000
    )
    distances = abs(np.array(fit.model, float) - problem["values"])
    return bool(fit.converged and (distances < allowed).all())
