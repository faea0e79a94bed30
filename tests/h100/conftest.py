import pytest


@pytest.fixture(autouse=True)
def pool_of_three_quarters(monkeypatch):
    """This is every release's limit if nothing is preallocated."""
    for name in "CLIENT_MEM_FRACTION", "PYTHON_CLIENT_MEM_FRACTION", "PYTHON_CLIENT_ALLOCATOR":
        monkeypatch.delenv(f"XLA_{name}", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
