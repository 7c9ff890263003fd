"""A trial's miniature takes the paths of the real product, and stays small. No kernel runs here."""

import dataclasses
import functools
import math
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import Format
from jaxquant.kernels import dispatch
from jaxquant.kernels.device import MODELS
from jaxquant.kernels.interface import Epilogue, Operands, Product
from tests.kernels.test_dispatch import needs_mosaic

pytestmark = needs_mosaic

FORMATS = [
    Format("int4"),
    Format("int4", group_size=32, offset="float"),
    Format("int4", group_size=96, offset="int"),
    Format("int4", group_size=1024),
    Format("int4", group_size="tensor"),
    Format("nf4", double_quant=True),
    Format("int8"),
    Format("int8", group_size="channel", double_quant=2000),
    Format("int3"),
    Format("fp8_e4m3"),
]
# The widths of real models, and others that no tile divides.
SIZES = [128, 331, 576, 768, 1100, 2048, 3072, 4096, 5000, 11008, 14336, 28672, 50257, 128256]
ROWS = [1, 3, 8, 13, 32, 33, 64, 100, 129, 300, 512, 1000, 1100, 2048, 8191]


@functools.cache
def matrix(fmt, channels, depth):
    w = jax.ShapeDtypeStruct((channels, depth), jnp.float32)
    return jax.eval_shape(lambda w: jq.quantize(w, fmt, axis=1), w)


def types(fmt, dtype, product, rows, channels, depth):
    x = jax.ShapeDtypeStruct((rows, channels if product.transposed else depth), dtype)
    return Operands(x, matrix(fmt, channels, depth), jax.ShapeDtypeStruct((1,), dtype))


def random_products(model, seed, count):
    """Each real product, as a function that launches it, with one that launches its miniature."""
    rng, device = np.random.default_rng(seed), MODELS[model]
    backend = dispatch.load("pallas_tpu" if device.platform == "tpu" else "pallas_gpu")

    def pick(choices):
        return choices[rng.integers(len(choices))]

    while count:
        fmt, dtype = pick(FORMATS), jnp.dtype(pick(["bfloat16", "float16", "float32"]))
        direction = pick([{}, {"transposed": True}, {"compute": "int8"}])
        product = Product(**direction, epilogue=Epilogue(dtype))
        device = dataclasses.replace(device, precision=pick([None, None, "highest"]))
        real = types(fmt, dtype, product, pick(ROWS), pick(SIZES), pick(SIZES))
        is_fp8_as_int8 = product.compute and fmt.element == "fp8_e4m3"
        if is_fp8_as_int8 or backend.refusal(real.x, real.w, product, device):
            continue
        miniature = backend.miniature(real.x, real.w, product, device)
        small = types(fmt, dtype, product, miniature.rows, miniature.channels, miniature.depth)
        count -= 1
        yield (
            functools.partial(trace, backend, real, product, device),
            functools.partial(trace, backend, small, product, device, miniature.tile),
        )


def trace(backend, operands, product, *options):
    def run(x, w):
        bias = jnp.zeros(product.outer(w), x.dtype)
        return backend.run(Operands(x, w, bias), product, *options)

    jax.eval_shape(run, operands.x, operands.w)
    return operands


def blocks(size, block, most):
    """How many there are, counted up to `most`, and how much of the last is filled."""
    return min(math.ceil(size / block), most), size % block


def gpu_paths(x, q, bias, plan):
    sizes = ("steps", "steps_per_term", "steps_per_split", "outputs", "tiles")
    splits = np.diff([*range(0, plan.steps, plan.steps_per_split), plan.steps])
    uses_of_a_stage = 2 * plan.stages + 1
    paths = {
        "plan": dataclasses.replace(plan, **dict.fromkeys(sizes, 1)),
        "split": len(splits) > 1,
        "short last split": splits[-1] < splits[0],
        "steps of a block": {min(steps, uses_of_a_stage) for steps in splits},
        "last step": x.shape[-1] % plan.inner,
        "outputs": blocks(plan.outputs, plan.outer, 2),
        "rows": blocks(x.shape[-2], plan.rows, 2),
        "several bands of rows": x.shape[-2] > 8 * plan.rows,
    }
    return paths, jnp.zeros((*x.shape[:-1], plan.outputs))


def tpu_paths(operands, outer, plan, epilogue, interpreted):
    stack, rows, inner = operands.x.shape
    paths = {
        "plan": plan,
        "epilogue": epilogue,
        "steps": blocks(inner, plan.inner, 3),
        "outputs": blocks(outer, plan.outer, 2),
        "rows": blocks(rows, plan.rows, 2),
        "codes": np.mod(
            operands.codes.shape[1:],
            (plan.channels, plan.words)[:: -1 if plan.channels_in_lanes else 1],
        ).tolist(),
        "fixed indices": jax.tree.map(lambda a: [size == 1 for size in a.shape], operands),
    }
    return paths, jnp.zeros((stack, rows, outer))


@pytest.fixture
def paths_of(monkeypatch):
    """Reads the paths from what a back end hands to its launcher."""
    launches = []

    def record(read, *args):
        paths, result = read(*args)
        launches.append(paths)
        return result

    for name, read in (("pallas_gpu", gpu_paths), ("pallas_tpu", tpu_paths)):
        monkeypatch.setattr(dispatch.load(name), "launch", functools.partial(record, read))

    def paths_of(launch):
        launches.clear()
        q = launch().w
        assert launches
        group = q.format.group_size if q.scales.shape[-1] > 1 else 32
        scale_blocks = 0 if q.block_scales is None else min(q.block_scales.size, 2)
        return [*launches, q.scales.shape[-1] > 1, q.shape[-1] % group, scale_blocks], q

    return paths_of


@pytest.mark.parametrize(
    ("model", "seed", "count"),
    [("sm_90", 0, 6), ("v5e", 0, 6)]
    + [pytest.param(m, s, 20, marks=pytest.mark.sweep) for s in (1, 2) for m in MODELS],
)
def test_a_miniature_has_the_real_plan_on_a_smaller_grid(model, seed, count, paths_of):
    for real, miniature in random_products(model, seed, count):
        (want, q), (got, small) = paths_of(real), paths_of(miniature)
        assert got == want, (q, small)
        assert small.size <= min(q.size, 2**24), (q, small)


def branches_of(launch):
    """Each move from one line to another in a Pallas back end, while it traces its kernel."""
    branches = set()

    def enter(frame, event, _):
        path, line = pathlib.Path(frame.f_code.co_filename), None
        # Only the real product has to choose its tile.
        if not path.parent.name.startswith("pallas_") or path.stem in (
            "plan",
            "__init__",
            "layout",
        ):
            return None

        def step(frame, event, _):
            nonlocal line
            branches.add((path.name, line, frame.f_lineno))
            line = frame.f_lineno
            return step

        return step

    jax.clear_caches()
    before = sys.gettrace()
    sys.settrace(enter)
    try:
        launch()
    finally:
        sys.settrace(before)
    return branches


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sm_80", "sm_90", "v5e"])
def test_tracing_a_miniature_takes_every_branch_that_the_real_product_takes(model):
    """Unlike the test above, this needs no list of what the kernels branch on."""
    for real, miniature in random_products(model, seed=5, count=4):
        want = branches_of(real)
        assert any(name == "kernel.py" for name, *_ in want)
        assert branches_of(miniature) == want
