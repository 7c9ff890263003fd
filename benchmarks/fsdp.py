"""The bytes that a LoRA step moves when one mesh axis shards both the weights and the batch."""

import subprocess
import sys

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding

import jaxquant as jq
from harness.programs import moved_bytes
from jaxquant.formats.trees import PyTree

DEVICES, LAYERS, WIDTH = 8, 2, 256


def apply(params: PyTree, x: jax.Array) -> jax.Array:
    for up, down in params:
        x += jax.nn.gelu(x @ up) @ down
    return x


def loss(adapters: PyTree, params: PyTree, x: jax.Array) -> jax.Array:
    return jnp.square(jq.quantized(apply)(jq.lora.attach(params, adapters), x)).mean()


def measure() -> None:
    mesh = jax.make_mesh((DEVICES,), ("data",), axis_types=(AxisType.Auto,))
    by_rows = NamedSharding(mesh, jax.P("data"))
    params = [(jnp.ones((WIDTH, 4 * WIDTH)), jnp.ones((4 * WIDTH, WIDTH)))] * LAYERS
    params = jax.device_put(params, by_rows)
    print("| Rows | Moved with float32 weights | With NF4 |\n| --- | --- | --- |")
    for rows in (8, 512, 16384):
        x = jax.device_put(jnp.ones((rows, WIDTH)), by_rows)
        cells = []
        for weights in params, jq.quantize_params(apply, params, x, format="nf4"):
            adapters = jq.lora.init(jax.random.key(0), weights)
            cells.append(f"{moved_bytes(jax.grad(loss), adapters, weights, x) / 1e6:.1f} MB")
        print(f"| {rows} | {' | '.join(cells)} |")


def main() -> None:
    # The number of devices is fixed once JAX has started, so this needs a process of its own.
    sys.stdout.flush()
    subprocess.run([sys.executable, "-m", __name__], check=True)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    measure()
