"""A Llama as other libraries quantize it: its bytes, and its weights back in float32."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax
import jax.numpy as jnp
import qwix

import jaxquant as jq
from benchmarks import llama_cpp
from benchmarks.language import nbytes


class Peer(NamedTuple):
    library: str
    name: str
    nbytes: int
    params: dict[str, jax.Array]


def files_in(folder: Path, model: jq.llm.Model) -> Iterator[Peer]:
    """Those of the GGUF files and the bitsandbytes checkpoints in `folder`."""
    for path in sorted(folder.iterdir()):
        yield _bitsandbytes(path) if path.is_dir() else _llama_cpp(path, model)


def qwix_models(model: jq.llm.Model) -> Iterator[Peer]:
    for name, element, bits in (("int4", jnp.int4, 4), ("NF4", "nf4", 4), ("int8", jnp.int8, 8)):
        yield _qwix(model.params, name, element, bits)


def _bitsandbytes(folder: Path) -> Peer:
    params = jq.llm.load(folder).params
    floats = {name: jnp.asarray(jq.dequantize(w), jnp.float32) for name, w in params.items()}
    return Peer("bitsandbytes", folder.name, nbytes(params), floats)


def _llama_cpp(path: Path, model: jq.llm.Model) -> Peer:
    """Decoded by llama.cpp's own Python package."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def read(name: str) -> jax.Array:
        tensor = tensors[name]
        values = jnp.asarray(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        # The converter interleaves the halves of a head.
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            pairs = values.reshape(-1, model.architecture.head_dim // 2, 2, values.shape[1])
            return pairs.swapaxes(1, 2).reshape(values.shape)
        return values

    params = {name: read(stored) for name, stored in llama_cpp.tensor_names(model).items()}
    return Peer("llama.cpp", path.stem, sum(int(t.n_bytes) for t in tensors.values()), params)


def _qwix(params: dict[str, jax.Array], name: str, element: Any, bits: int) -> Peer:
    """In groups of 64. A scale is counted as 16 bits, as it is for a bfloat16 model."""

    def round_trip(w: jax.Array) -> jax.Array:
        if w.ndim == 1:
            return w
        q = qwix.quantize(
            jnp.asarray(w, jnp.float32), element, channelwise_axes=[0], tiled_axes={1: 64}
        )
        return qwix.dequantize(q)

    sizes = [
        w.size * (bits + 16 / 64) / 8 if w.ndim > 1 else w.nbytes for w in jax.tree.leaves(params)
    ]
    return Peer("qwix", name, int(sum(sizes)), jax.tree.map(round_trip, params))
