"""PyTorch's int4 kernel beside its own bfloat16 matmul. Its profiler cannot run beside JAX's."""

import argparse
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

GROUP = 128
_COPIES = 6  # Of the int4 weight, which take several times an H100's L2 cache.


def contenders(torch: Any, depth: int, channels: int, device: str) -> dict[str, Callable]:
    """Each takes `x` and the index of a copy of the weight."""
    aten = torch.ops.aten
    levels = torch.randint(16, (channels, depth), dtype=torch.int32, device=device)
    scales = torch.full((depth // GROUP, channels), 1 / 64, dtype=torch.bfloat16, device=device)
    scales_and_zeros = torch.stack([scales, 0 * scales], -1)
    if device == "cuda":
        pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).to(torch.uint8)
        packed, multiply = aten._convert_weight_to_int4pack(pairs, 8), aten._weight_int4pack_mm
    else:
        packed = aten._convert_weight_to_int4pack_for_cpu(levels, 1)
        multiply = aten._weight_int4pack_mm_for_cpu
    codes = [packed.clone() for _ in range(_COPIES)]
    floats = [((levels - 8) / 64).to(torch.bfloat16) for _ in range(_COPIES)]
    return {
        "bfloat16": lambda x, i: x @ floats[i].T,
        "int4": lambda x, i: multiply(x, codes[i], GROUP, scales_and_zeros),
    }


def microseconds(torch: Any, product: Callable, x: Any) -> float:
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CUDA if x.is_cuda else kinds.CPU]) as profile:
        for i in range(_COPIES):
            product(x, i)
        if x.is_cuda:
            torch.cuda.synchronize()
    clock = "self_device_time_total" if x.is_cuda else "self_cpu_time_total"
    return sum(getattr(event, clock) for event in profile.key_averages()) / _COPIES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_int4", description=__doc__)
    parser.add_argument("shapes", help="such as 8192x8192,4096x14336")
    parser.add_argument("rows", help="such as 1,16")
    parser.add_argument("--small", action="store_true", help="shrink it, and run on the CPU")
    options = parser.parse_args()
    if not importlib.util.find_spec("torch"):
        return print("not measured: PyTorch is not installed")
    import torch

    device, figures = "cpu" if options.small else "cuda", []
    for shape in ["256x128"] if options.small else options.shapes.split(","):
        depth, channels = map(int, shape.split("x"))
        products = contenders(torch, depth, channels, device).values()
        for rows in map(int, options.rows.split(",")):
            x = torch.randn(rows, depth, dtype=torch.bfloat16, device=device)
            want, got = (product(x, 0).float() for product in products)
            if not (got - want).norm() < 0.02 * want.norm():
                raise AssertionError("PyTorch's int4 product is not that of the same weights")
            rounds = [[microseconds(torch, product, x) for product in products] for _ in range(3)]
            base, int4 = map(statistics.median, zip(*rounds, strict=True))
            figures.append(f"{shape}, M = {rows}: {base / int4:.2f}x, {int4:.1f} us")
    print(f"int4 over bfloat16, PyTorch {torch.__version__}; {'; '.join(figures)}")


if __name__ == "__main__":
    main()
