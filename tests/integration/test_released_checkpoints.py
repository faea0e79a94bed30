import flax.serialization
import orbax.checkpoint as ocp
from released.resuming import TEMPLATE, check_resumes
from released.runs import FOLDER


def test_flax():
    check_resumes(flax.serialization.from_bytes(TEMPLATE, (FOLDER / "runs.msgpack").read_bytes()))


def test_orbax():
    with ocp.StandardCheckpointer() as checkpointer:
        check_resumes(checkpointer.restore(FOLDER / "orbax", TEMPLATE))
