"""The costs of rounding a product's inputs, as each kind of runtime does it."""

import numpy as np
import pytest

import jaxquant as jq
from jaxquant.calibration import costs
from jaxquant.calibration.compress import Budget, compressing
from jaxquant.calibration.costs import InputRounding
from jaxquant.calibration.menu import Choices


def squared_errors(x, length):
    blocks = x.astype(float).reshape(len(x), -1, length)
    step = abs(blocks).max(-1, keepdims=True) / 127
    return np.square(np.round(blocks / step) * step - blocks).reshape(x.shape)


def test_measured_noise_is_that_of_rounding_each_row(normal):
    x, effects = normal(400, 512) ** 3, np.square(normal(400))
    found = costs.measured_noise([(x[:150], effects[:150]), (x[150:], effects[150:])], (32, 256))
    energy = effects @ np.square(x, dtype=float).mean(1)
    for length, noise in found.items():
        np.testing.assert_allclose(noise, effects @ squared_errors(x, length) / energy, rtol=1e-2)


def test_long_blocks_cost_more_only_where_the_runtime_rounds_inputs(normal):
    w, x = normal(256, 64), normal(2048, 256)
    x[:, 0] *= 30
    w[0] = 0  # The outlier matters only by the coarse step that it gives the others.
    menu = jq.Format("int8", group_size=32), jq.Format("int8", group_size=256)

    def distances(rounding):
        choices = Choices(lambda *_: menu, input_rounding=rounding)
        options = [(x,)], Budget(bits=10), "mse", choices, None
        with compressing(lambda w, x: x @ w, w, *options) as calibrated:
            (found,) = calibrated.distances().values()
        return found

    added = distances(InputRounding.INT8_BLOCKS) - distances(InputRounding.NONE)
    short, long = (squared_errors(x, length).sum(0) @ np.square(w).sum(1) for length in (32, 256))
    assert added[1] / added[0] == pytest.approx(long / short, rel=0.1)
