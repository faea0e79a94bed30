import collections
import gc
import itertools
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["pytester"]

# Compiling takes most of the time. Set XLA_FLAGS, even to nothing, to test optimized machine code.
QUICK_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
]
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_FLAGS))
# The tests need four devices and a CPU's plans, so they leave a GPU alone, in subprocesses too.
os.environ["JAX_PLATFORMS"] = "cpu"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Many tests compile the same program. Workers do not share a cache, as it has no lock."""
    worker = os.getenv("PYTEST_XDIST_WORKER", "alone")
    folder = config.rootpath / ".pytest_cache" / "xla" / worker
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, default=1, help="run one in this many tests of a file")


@pytest.hookimpl(trylast=True)  # `-m` and `--deselect` come first.
def pytest_collection_modifyitems(config, items):
    counts = collections.defaultdict(itertools.count)
    items[:] = [item for item in items if next(counts[item.path]) % config.option.sample == 0]


def pytest_collection_finish():
    """Tracing makes many small objects, and collecting them often takes a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture
def x64():
    from support import enable_x64

    with enable_x64(True):
        yield
