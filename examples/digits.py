"""Fit a small classifier to scikit-learn's digits with SciPy's L-BFGS."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.optimize import minimize
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jarp_eqx as jarp


@jarp.define
class Classifier:
    hidden: Float[Array, "pixels width"] = jarp.array()
    output: Float[Array, "width classes"] = jarp.array()
    bias: Float[Array, " classes"] = jarp.array()
    name: str = jarp.static(default="digits")
    activation: Callable = jarp.auto(default=jnp.tanh)

    @jarp.typed
    def __call__(self, images: Float[Array, "n pixels"]) -> Float[Array, "n classes"]:
        return self.activation(images @ self.hidden) @ self.output + self.bias[None]


@jarp.filter_jit
@jax.value_and_grad
def loss(flat, structure, images, labels):
    log_p = jax.nn.log_softmax(structure.unravel(flat)(images))
    return -log_p[jnp.arange(len(labels)), labels].mean() + 1e-4 * flat @ flat


def main():
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        images / 16, labels, test_size=0.25, random_state=0
    )
    random = np.random.default_rng(0)
    model = Classifier(
        hidden=random.normal(0, 0.1, (64, 32)),
        output=random.normal(0, 0.1, (32, 10)),
        bias=np.zeros(10),
    )

    flat, structure = jarp.ravel(model)
    fit = minimize(
        loss,
        flat,
        args=(structure, train_x, train_y),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 200},
    )
    model = structure.unravel(fit.x)
    print(f"{model.name}: {structure.size} parameters, {fit.nit} iterations")

    probabilities = jax.nn.softmax(model(jnp.asarray(test_x)))
    correct = probabilities.argmax(axis=1) == test_y
    confidence = probabilities.max(axis=1)
    levels = jarp.lax.first_true_index([confidence > 0.99, confidence > 0.8])
    for level, label in enumerate(["sure", "likely", "unsure"]):
        chosen = correct[levels == level]
        print(f"{label:>7}: {chosen.sum():3} of {len(chosen):3} correct")
    print(f"held-out accuracy: {correct.mean():.3f}")


if __name__ == "__main__":
    main()
