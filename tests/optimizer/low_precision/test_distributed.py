import socket
import subprocess
import sys

import distributed_worker
import jax.numpy as jnp
import pytest

pytestmark = pytest.mark.slow


def test_two_processes_compile_once_and_match_one_device():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, distributed_worker.__file__, str(port)]
    workers = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    want = f"digest 4 {distributed_worker.train(jnp.asarray)}"
    assert all(want in output for output in outputs)
