import jax
import pytest
from hypothesis import HealthCheck, settings

from jarp_eqx._transforms import _fallback

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# Beside `ecosystem/`, these run other libraries.
RUN_OTHERS = {
    "test_optimizer.py",
    "test_uncertainty.py",
    "test_fit.py",
    "test_profile.py",
}


@pytest.fixture(autouse=True)
def strict_promotion(request):
    """Hold the library to JAX's strictest rules, where no other library runs."""
    if request.path.parent.name == "ecosystem" or request.path.name in RUN_OTHERS:
        yield
        return
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(autouse=True)
def forget_call_sites():
    """A call site warns of a fallback once, but may serve several tests."""
    _fallback._warned.clear()
