import importlib

import pytest

import jaxquant as jq


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("transform.quantize_params", "quantize_params"),
        ("transform.report", "report"),
        ("transform.quantized", "quantized"),
        ("formats.tree_shardings", "shardings"),
    ],
)
def test_a_public_function_is_still_in_the_module_that_it_was_released_in(module, name):
    assert getattr(importlib.import_module(f"jaxquant.{module}"), name) is getattr(jq, name)
