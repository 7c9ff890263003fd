"""One optimizer step on a GPU, beside `optax.adamw` in float32. `make gpu-check` runs it."""

import argparse
import functools

from benchmarks import optimizer
from benchmarks.device_time import Rotated, interleaved


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_optimizer", description=__doc__)
    parser.add_argument("--small", action="store_true", help="shrink it, for a rehearsal")
    shapes = [(64, 128)] if parser.parse_args().small else optimizer.SHAPES
    contenders = {}
    for name, (tx, dtype) in optimizer.contenders().items():
        params, grads = optimizer.random_arrays(dtype, shapes)
        step = functools.partial(optimizer.step, tx)
        contenders[name] = Rotated(step, params, tx.init(params), grads)
        contenders[name].place()
    seconds, remark = interleaved(contenders)
    base = seconds.pop(optimizer.PLAIN)
    figures = "; ".join(f"{name}: {s / base:.2f}x" for name, s in seconds.items())
    print(f"time over optax's {base * 1e6:.0f} us, 1.3x at most by default; {figures}{remark}")


if __name__ == "__main__":
    main()
