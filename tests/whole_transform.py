"""A NumPyro transform that JAX cannot flatten. A stored pickle names it."""

import jax.numpy as jnp
from numpyro.distributions.transforms import Transform


class Sinh(Transform):
    def __call__(self, u):
        return jnp.sinh(u)

    def _inverse(self, x):
        return jnp.arcsinh(x)

    def log_abs_det_jacobian(self, u, x, intermediates=None):
        return jnp.log(jnp.cosh(u))
