import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxquant as jq
from tests.optim import released_chains
from tests.optim.released import FOLDER, floats
from tests.optim.training import assert_same_bits


@pytest.fixture(scope="module")
def halfway():
    return jq.load(FOLDER / "chains.safetensors", like=released_chains.start())


def test_orbax_restores_a_released_state_against_a_fresh_one(halfway):
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(FOLDER / "chains_orbax", released_chains.start())
    assert_same_bits(restored, halfway)


@pytest.mark.parametrize("name", released_chains.optimizers())
def test_a_released_state_continues_as_it_did_in_that_release(name, halfway):
    params, state = released_chains.half_a_run(released_chains.optimizers()[name], *halfway[name])
    for key, want in jq.load(FOLDER / "chains_end.safetensors")[name].items():
        np.testing.assert_allclose(floats(params)[key], want, 2**-10 if key == "narrow" else 1e-5)
    assert jq.optim.metrics(state)["skipped_steps"] == 2
