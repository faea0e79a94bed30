import gc

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Tracing makes many small objects, and collecting them often takes a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture
def x64():
    from support import enable_x64

    with enable_x64(True):
        yield


@pytest.fixture
def noise_by_position(monkeypatch):
    """Formats 1 to 4 numbered the noise by each leaf's position. This repeats their runs."""
    from stable_state._formats.rounding import streams

    of_state = lambda noise, narrow, _: streams(noise, list(narrow))
    of_weights = lambda noise, numbers: streams(noise, [n + i for i, n in enumerate(numbers)])
    monkeypatch.setattr("stable_state._low_precision.layer._streams", of_state)
    monkeypatch.setattr("stable_state._formats.weights.streams", of_weights)
