"""A product of many rows of bfloat16 activations, beside PyTorch and OpenVINO."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxquant as jq
from jaxquant.kernels.tuning import median_seconds
from jaxquant.native import library

ROWS, SIZE, GROUP, ROUNDS = 512, 4096, 128, 15
FORMATS = {"int4": jq.Format("int4", group_size=GROUP), "NVFP4": "nvfp4", "FP8": "fp8_e4m3"}


def openvino_int4(w: np.ndarray) -> Callable[[np.ndarray], Any]:
    """The graph that its weight compression makes, with the precision that it chooses itself."""
    sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would report that to its makers.
    import openvino
    from openvino import opset13 as ops

    groups = w.T.reshape(SIZE, -1, GROUP)
    scales = np.abs(groups).max(-1, keepdims=True) / 7
    levels = (np.round(groups / scales) + 8).astype(np.uint8).ravel()
    codes = openvino.Tensor(levels[::2] | levels[1::2] << 4, groups.shape, openvino.Type.u4)
    centred = ops.subtract(ops.convert(ops.constant(codes), np.float16), np.float16(8))
    weight = ops.reshape(ops.multiply(centred, scales.astype(np.float16)), [SIZE, SIZE], False)
    x = ops.parameter([1, ROWS, SIZE], np.float32)
    model = openvino.Model([ops.matmul(x, ops.convert(weight, np.float32), False, True)], [x])
    request = openvino.Core().compile_model(model, "CPU").create_infer_request()
    return lambda x: request.infer([x[None]], share_inputs=True, share_outputs=True)[0][0]


def main() -> None:
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal((rows, SIZE), np.float32) for rows in (SIZE, ROWS))
    narrow, by_channel = torch.tensor(x).bfloat16(), torch.tensor(w.T.copy()).bfloat16()
    runs = {
        "PyTorch, dense bfloat16": lambda: torch.nn.functional.linear(narrow, by_channel),
        "OpenVINO, int4": functools.partial(openvino_int4(w), x),
    }
    for name, fmt in FORMATS.items():
        operands = jnp.asarray(x, jnp.bfloat16), jq.quantize(w, fmt)
        for compute in (None, "int8")[: 1 if name == "FP8" else 2]:
            product = jax.jit(functools.partial(jq.matmul, compute=compute))
            runs[f"{name}, {compute or 'float'} compute"] = functools.partial(product, *operands)
    exact = x @ w
    for name, run in runs.items():
        y = run()
        y = np.asarray(y.float() if torch.is_tensor(y) else y, np.float32)
        if not np.linalg.norm(y - exact) < 0.15 * np.linalg.norm(exact):
            raise AssertionError(f"{name} is wrong")

    seconds = median_seconds(list(runs.values()), ROUNDS)
    print(f"| {ROWS} x {SIZE} x {SIZE}, with {library.bfloat16_unit()} | Speed |\n| --- | --- |")
    for i, (name, own) in enumerate(zip(runs, seconds, strict=True)):
        print(f"| {name} |", f"{seconds[0] / own:.2f}x |" if i else f"{own * 1e3:.1f} ms |")
