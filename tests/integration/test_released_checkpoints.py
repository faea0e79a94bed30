import functools

import flax.serialization
import orbax.checkpoint as ocp
import pytest
from released.cases import CASES, FOLDERS, IDS, assert_opens_whole
from support import assert_same_bits


@functools.cache
def with_flax(format):
    return flax.serialization.msgpack_restore((FOLDERS[format] / "runs.msgpack").read_bytes())


@functools.cache
def with_orbax(format):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDERS[format] / "orbax")


@pytest.mark.parametrize("case", CASES, ids=IDS)
def test_what_a_checkpointer_returns_without_a_template_opens_whole(case):
    assert_opens_whole(case, with_flax(case.format)[case.name]["1"])
    assert_opens_whole(case, with_orbax(case.format)[case.name][1])


@pytest.mark.parametrize("name", ["3-8bit-compensated", "2-adamw-bf16_compensated"])
def test_an_unchanged_layout_is_restored_into_a_fresh_state(name):
    case = CASES[IDS.index(name)]
    params, want = case.unpickled()
    saved = with_flax(case.format)[case.name]["1"]
    assert_same_bits(flax.serialization.from_state_dict(case.tx.init(params), saved), want)
