import flax.serialization
import orbax.checkpoint as ocp
import pytest
from released import runs_1, runs_2
from released.resuming_1 import TEMPLATE, check_resumes
from released.test_format_2 import template, unpickled
from support import assert_same_bits


def with_flax(folder, like):
    return flax.serialization.from_bytes(like, (folder / "runs.msgpack").read_bytes())


def with_orbax(folder, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "orbax", like)


@pytest.mark.parametrize("restore", [with_flax, with_orbax])
def test_format_1(restore):
    check_resumes(restore(runs_1.FOLDER, TEMPLATE))


@pytest.mark.parametrize("restore", [with_flax, with_orbax])
def test_format_2_holds_what_its_pickles_do(restore):
    restored = restore(runs_2.FOLDER, {run: template(run) for run in runs_2.STORES})
    assert_same_bits(restored, {run: unpickled(run) for run in runs_2.STORES})
