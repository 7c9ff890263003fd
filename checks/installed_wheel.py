"""Fails unless the installed jaxquant runs a product and attention on its native kernel."""

import jax
import numpy as np

import jaxquant as jq


def apply(w: jax.Array, x: jax.Array) -> jax.Array:
    y = x @ w
    return jax.nn.softmax(y @ y.T / 8) @ y


rng = np.random.default_rng(0)
w, x = rng.standard_normal((2, 128, 128), np.float32) / 4
q = jq.quantize(w, "int8")
print(explained := jq.explain(apply, q, x))
if explained.count(" native (") != 2:
    raise SystemExit("The native kernel is missing.")
np.testing.assert_allclose(jq.quantized(apply)(q, x), apply(jq.dequantize(q), x), atol=1e-4)
