"""The other libraries' int4 products. Each function takes a float `[K, N]` weight."""

import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import qwix
from onnx import TensorProto, helper, numpy_helper

_qwix_dot = jax.jit(qwix.dot)


def qwix_int4(w: np.ndarray, group: int) -> Callable:
    q = qwix.quantize(jnp.asarray(w), jnp.int4, channelwise_axes=[1], tiled_axes={0: group})
    return lambda x: _qwix_dot(x, q)


def onnx_int4(w: np.ndarray, group: int) -> Callable:
    """`MatMulNBits` at `accuracy_level=4`, which is int8 compute."""
    depth, channels = w.shape
    groups = w.T.reshape(channels, -1, group)
    scales = np.abs(groups).max(-1) / 7
    levels = (np.round(groups / scales[..., None]) + 8).astype(np.uint8)
    weights = {"codes": levels[..., ::2] | levels[..., 1::2] << 4, "scales": scales}
    sizes = {"K": depth, "N": channels, "bits": 4, "block_size": group}
    node = helper.make_node(
        "MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", accuracy_level=4, **sizes
    )
    matrix = functools.partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT)
    graph = helper.make_graph(
        [node],
        "matmul",
        [matrix("x", shape=["rows", depth])],
        [matrix("y", shape=["rows", channels])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    # Its threads may spin within a call, but not while the next contender is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(None, {"x": x})[0]
