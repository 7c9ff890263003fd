"""An optimizer step, and a gradient in 8 bits, on a GPU. `make gpu-check` runs it."""

import argparse
import functools

import jax
import jax.numpy as jnp

import jaxquant as jq
from benchmarks import low_precision, optimizer
from benchmarks.device_time import Rotated, interleaved


def of_optimizer(is_small: bool) -> str:
    shapes = [(64, 128)] if is_small else optimizer.SHAPES
    contenders = {}
    for name, (tx, dtype) in optimizer.contenders().items():
        params, grads = optimizer.random_arrays(dtype, shapes)
        step = functools.partial(optimizer.step, tx)
        contenders[name] = Rotated(step, params, tx.init(params), grads)
        contenders[name].place()
    seconds = interleaved(contenders)
    base = seconds.pop(optimizer.PLAIN)
    figures = "; ".join(f"{name}: {s / base:.2f}x" for name, s in seconds.items())
    return f"time over optax's {base * 1e6:.0f} us, 1.3x at most by default; {figures}"


def of_gradient(is_small: bool) -> str:
    width = 64 if is_small else 4096
    *params, x = jax.random.normal(jax.random.key(0), (3, width, width), jnp.bfloat16) / width**0.5
    contenders = {}
    for name, precision in {"bfloat16": None, "int8": "int8", "FP8": "fp8"}.items():
        loss = low_precision.mlp_loss
        loss = jq.low_precision(loss, forward=precision, backward=precision) if precision else loss
        contenders[name] = Rotated(jax.grad(loss), params, x)
        contenders[name].place()
    seconds = interleaved(contenders)
    base = seconds.pop("bfloat16")
    figures = "; ".join(f"{name}: {base / s:.2f}x" for name, s in seconds.items())
    return f"speed over bfloat16's {base * 1e6:.0f} us; {figures}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_training", description=__doc__)
    parser.add_argument("what", choices=["optimizer", "low_precision"])
    parser.add_argument("--small", action="store_true", help="shrink it, for a rehearsal")
    options = parser.parse_args()
    print((of_optimizer if options.what == "optimizer" else of_gradient)(options.small))


if __name__ == "__main__":
    main()
