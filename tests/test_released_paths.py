import importlib
import pickle

import jax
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


def test_pickled_adapters_still_find_their_class():
    adapter = jq.lora.init(jax.random.key(0), jax.numpy.ones((4, 4)))
    assert pickle.loads(b"cjaxquant.lora\nAdapter\n.") is type(adapter)
