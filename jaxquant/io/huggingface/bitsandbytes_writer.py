"""Writes NF4 weights as transformers saves them with bitsandbytes."""

import json

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.format import Format, element_of
from jaxquant.formats.packing import unpack
from jaxquant.formats.qarray import QArray
from jaxquant.formats.scales import dynamic_tree
from jaxquant.io.settings import Settings

BLOCK, _NESTED_BLOCK = 64, 256
# bitsandbytes' blocks run across rows, so `BLOCK` must divide a row.
FORMAT = Format("nf4", group_size=BLOCK, double_quant=_NESTED_BLOCK)


def describe(dtype: np.dtype) -> Settings:
    """The `quantization_config` of a model with all linear layers but its head in `FORMAT`."""
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": dtype.name,
        "bnb_4bit_quant_storage": "uint8",
    }


def tensors_of(name: str, q: QArray) -> dict[str, np.ndarray]:
    assert q.centre is not None
    state = {
        "quant_type": "nf4",
        "blocksize": BLOCK,
        "dtype": q.dtype.name,
        "shape": list(q.shape),
        "nested_blocksize": _NESTED_BLOCK,
        "nested_dtype": "float32",
        "nested_offset": q.centre.item(),
    }
    return {
        name: np.asarray(_in_pairs(q)),
        f"{name}.absmax": np.ravel(q.scales),
        f"{name}.quant_map": np.array(element_of(FORMAT).table, np.float32),
        f"{name}.nested_absmax": np.array(q.block_scales, np.float32).ravel(),
        f"{name}.nested_quant_map": np.array(dynamic_tree(), np.float32),
        f"{name}.quant_state.bitsandbytes__nf4": np.frombuffer(
            json.dumps(state).encode(), np.uint8
        ),
    }


@jax.jit
def _in_pairs(q: QArray) -> jax.Array:
    levels = unpack(q.codes, element_of(FORMAT)).astype(jnp.uint8).reshape(-1, 2)
    return levels[:, :1] << 4 | levels[:, 1:]
