"""The trial that a Pallas kernel must pass before `auto` uses it."""

import dataclasses
import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from harness.reference import ACTIVATIONS, assert_close, decode, f64
from jaxquant import Format
from jaxquant.kernels import dispatch, portable, trial
from jaxquant.kernels.interface import Epilogue


@pytest.fixture(autouse=True)
def no_verdicts():
    def forget():
        trial._verdict.cache_clear()
        trial._run_miniature.cache_clear()
        trial._warned.clear()
        jax.clear_caches()

    forget()
    yield
    forget()


@pytest.fixture
def replace_kernel(interpret, monkeypatch):
    return lambda device, run: monkeypatch.setattr(dispatch.load(interpret(device)), "run", run)


def sound(operands, product, device, *_):
    return portable.run(operands, product, device)


def test_a_trellis_has_a_trial(interpret, normal):
    interpret("sm_90")
    x, q = normal(3, 320), jq.quantize(normal(320, 64), "trellis3")
    assert jq.explain(x, q).startswith("pallas_gpu")


def does_not_compile(*_):
    raise RuntimeError("ptxas is too old\nand more")


def gives_nan(*args):
    return sound(*args).at[-1, -1].set(jnp.nan)


@pytest.mark.parametrize(
    ("device", "fault", "message"),
    [
        ("sm_90", does_not_compile, "RuntimeError: ptxas is too old"),
        ("v5e", gives_nan, "differs from the jnp path's"),
    ],
)
def test_a_kernel_that_fails_is_replaced(device, fault, message, replace_kernel, normal):
    replace_kernel(device, fault)
    x, q = normal(3, 256), jq.quantize(normal(256, 128), "int4")
    with pytest.warns(UserWarning, match=f"failed a trial.*{message}") as warnings:
        y = jax.jit(jax.vmap(lambda x: x @ q))(x)
        assert "failed a trial on this device" in jq.explain(normal(4, 256), q)
    assert len(warnings) == 1
    assert_close(y, x @ decode(q))


@pytest.mark.parametrize("device", ["sm_90", pytest.param("v5e", marks=pytest.mark.sweep)])
def test_a_shape_that_does_not_compile_falls_back_alone(device, replace_kernel, normal):
    def lacks_memory(operands, *args):
        y = sound(operands, *args)
        if len(operands.x) < 4000:
            return y
        # This passes tracing and lowering, and only the compiler refuses it.
        return jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct(y.shape, y.dtype))(y)

    replace_kernel(device, lacks_memory)
    x, q = normal(4096, 128), jq.quantize(normal(128, 128), "int4")
    with pytest.warns(UserWarning, match=r"does not compile for a weight of shape \(128, 128\)"):
        assert_close(x @ q, x @ decode(q))
    assert jq.explain(x[:3072], q).startswith("pallas")


def test_a_huge_weight_is_only_compiled_for(replace_kernel):
    def record(operands, *args):
        jax.debug.callback(lambda: run.append(operands.w.size))
        traced.append(operands.w.shape)
        return sound(operands, *args)

    run, traced = [], []
    replace_kernel("sm_90", record)
    x = jax.ShapeDtypeStruct((1, 16384), jnp.bfloat16)
    for channels in (2**17, 2**18):
        q = jax.eval_shape(lambda n=channels: jq.quantize(jnp.ones((16384, n)), "int4"))
        assert jq.explain(x, q).startswith("pallas_gpu")
    assert traced[1:] == [(2**17, 16384), (2**18, 16384)]  # They share one miniature.
    assert run and max(run) < 2**20


@dataclasses.dataclass(frozen=True)
class Layer:
    rows: int
    depth: int
    channels: int
    format: Format | str = "int4"
    dtype: str = "bfloat16"
    result_dtype: str | None = None
    compute: str | None = None
    has_bias: bool = False
    activation: object = None
    transposed: bool = False
    stack: tuple[int, ...] = ()
    precision: str | None = None
    scale_dtype: str | None = None  # To which the scales are cast after quantizing.

    def operands(self, normal):
        inner, outer = (self.depth, self.channels)[:: -1 if self.transposed else 1]
        q = jq.quantize(normal(*self.stack, self.depth, self.channels) / inner**0.5, self.format)
        q = dataclasses.replace(q, scales=q.scales.astype(self.scale_dtype or q.scales.dtype))
        x = normal(*self.stack, self.rows, inner).astype(self.dtype)
        return x, q, normal(outer) if self.has_bias else None

    def __call__(self, x, q, bias):
        options = {"compute": self.compute, "preferred_element_type": self.result_dtype}
        with jax.default_matmul_precision(self.precision):
            if self.stack:
                return jq.matmul(x, q, **options)
            options |= {"activation": self.activation, "transpose_w": self.transposed}
            return jq.dense(x, q, bias, **options)

    def trace(self):
        """Has the trial run, and needs no real operands."""
        return jax.eval_shape(lambda: self(*self.operands(lambda *shape: jnp.ones(shape))))


def gpu_plan(operands, product, device, tile):
    return dispatch.load("pallas_gpu")._plan(operands.x, operands.w, product, device, tile)


def tpu_plan(operands, product, device, tile):
    return dispatch.load("pallas_tpu").plan_for(operands.x, operands.w, product, device, tile)


# Each of these takes a plan, the operands, and the sound product, and gives a faulty product.


def without_inner(start_of):
    """Leaves out the terms from `start_of(plan, length)` on."""

    def fault(plan, operands, multiply):
        x = operands.x
        return multiply(x=x.at[..., start_of(plan, x.shape[-1]) :].set(0))

    return fault


def without_outputs(start_of, axis):
    def fault(plan, operands, multiply):
        y = jnp.moveaxis(multiply(), axis, 0)
        return jnp.moveaxis(y.at[start_of(plan, len(y)) :].set(0), 0, axis)

    return fault


def where(is_taken):
    """Puts each output in its neighbour's place."""

    def fault(plan, operands, multiply):
        y = multiply()
        return jnp.roll(y, 1, -1) if is_taken(plan, operands, y) else y

    return fault


def first_matrix_s_scales(plan, operands, multiply):
    q = operands.w
    scales = jnp.broadcast_to(q.scales[:1], q.scales.shape) if q.ndim > 2 else q.scales
    return multiply(w=dataclasses.replace(q, scales=scales))


def first_block_s_scale(plan, operands, multiply):
    q = operands.w
    first = jnp.broadcast_to(q.block_scales[:1], q.block_scales.shape)
    return multiply(w=dataclasses.replace(q, block_scales=first))


def one_pass(plan, operands, multiply):
    return multiply(x=jax.lax.reduce_precision(operands.x, 8, 7))


def flattened_by_outliers(plan, operands, multiply):
    x = operands.x.astype(jnp.float32)
    largest = jnp.abs(x).max(-1, keepdims=True)
    is_outlier = largest > 20 * jnp.median(jnp.abs(x), -1, keepdims=True)
    is_dense = (x != 0).mean(-1, keepdims=True) > 0.5
    return multiply(x=jnp.where(is_outlier & is_dense & (jnp.abs(x) < largest / 100), 0, x))


LAST_STEP = without_inner(lambda plan, n: n - n % plan.inner)
LAST_OUTPUTS = without_outputs(lambda plan, n: n - n % plan.outer, -1)
LAST_ROWS = without_outputs(lambda plan, n: n - n % plan.rows, -2)
SMALL = Layer(3, 256, 128)
small = functools.partial(dataclasses.replace, SMALL)

# By name: a layer, and a fault in a path that it takes.
EITHER_DEVICE = {
    "a ragged last step of one value": (Layer(1, 4097, 256), LAST_STEP),
    "ragged outputs": (Layer(1, 128, 50257), LAST_OUTPUTS),
    "ragged rows": (Layer(4099, 128, 128), LAST_ROWS),
    "a second tile of outputs": (Layer(1, 128, 4096), without_outputs(lambda p, n: p.outer, -1)),
    "a second tile of rows": (Layer(4096, 128, 128), without_outputs(lambda p, n: p.rows, -2)),
    "the backward pass's last step": (Layer(2, 128, 50257, transposed=True), LAST_STEP),
    "a 16-bit result": (SMALL, where(lambda plan, operands, y: y.dtype == jnp.bfloat16)),
    "a float16 result of float32": (
        small(dtype="float32", result_dtype="float16"),
        where(lambda plan, operands, y: y.dtype == jnp.float16),
    ),
    "a bias": (small(has_bias=True), lambda plan, operands, multiply: multiply(bias=None)),
    "a float32 bias beside 16 bits": (
        small(has_bias=True),
        where(lambda plan, operands, y: operands.bias.dtype == jnp.float32),
    ),
    "an activation": (
        small(activation=jnp.tanh),
        lambda plan, operands, multiply: multiply(activation=None),
    ),
    "a stack": (small(stack=(4, 3)), first_matrix_s_scales),
    "double-quantized scales": (
        Layer(1, 128, 9216, Format("int8", group_size="channel", double_quant=2500)),
        first_block_s_scale,
    ),
    "scales that were cast": (
        small(scale_dtype="bfloat16"),
        where(lambda plan, operands, y: operands.w.scales.dtype == jnp.bfloat16),
    ),
    "outliers": (small(format="int8", compute="int8"), flattened_by_outliers),
}
ON_A_GPU = {
    "split sums": (
        Layer(1, 8192, 2048),
        without_inner(lambda plan, n: plan.steps_per_split * plan.inner),
    ),
    "a short last split": (
        Layer(1, 11008, 4096),
        without_inner(lambda p, n: p.steps // p.steps_per_split * p.steps_per_split * p.inner),
    ),
    "a bias in the kernel itself": (
        Layer(1, 4096, 128256, has_bias=True),
        where(lambda plan, operands, y: plan.splits == 1 and operands.bias is not None),
    ),
    "a stage's third use": (
        Layer(1, 4096, 128256),
        without_inner(lambda plan, n: 2 * plan.stages * plan.inner),
    ),
    "a second band of rows": (
        Layer(4096, 128, 128),
        without_outputs(lambda plan, n: 8 * plan.rows, -2),
    ),
    "two warpgroups": (Layer(512, 4096, 4096), where(lambda plan, *_: plan.warpgroups == 2)),
}
ON_A_TPU = {
    "a third step": (Layer(1, 14336, 128), without_inner(lambda plan, n: 2 * plan.inner)),
    "transposing": (Layer(1, 4096, 128), where(lambda plan, *_: not plan.channels_in_lanes)),
    "channels in lanes": (Layer(1, 11008, 128), where(lambda plan, *_: plan.channels_in_lanes)),
    "scaled sums": (SMALL, where(lambda plan, *_: plan.scales_sums)),
    "scaled weights": (small(rows=40), where(lambda plan, *_: not plan.scales_sums)),
    "full precision": (small(dtype="float32", precision="highest"), one_pass),
}
QUICK = {("sm_90", "a 16-bit result"), ("sm_90", "a bias"), ("v5e", "transposing")}
FAULTS = [
    pytest.param(
        device,
        *case,
        id=f"{device}: {name}",
        marks=() if (device, name) in QUICK else pytest.mark.sweep,
    )
    for device, own in (("sm_90", ON_A_GPU), ("v5e", ON_A_TPU))
    for name, case in (EITHER_DEVICE | own).items()
]


@pytest.mark.parametrize(("device", "layer", "fault"), FAULTS)
def test_a_fault_in_any_path_of_the_real_product_is_caught(device, layer, fault, replace_kernel):
    def run(operands, product, model, tile=None):
        def multiply(activation=product.epilogue.activation, **changes):
            epilogue = Epilogue(product.epilogue.dtype, activation)
            changed = dataclasses.replace(product, epilogue=epilogue)
            return sound(operands._replace(**changes), changed, model)

        plan = (tpu_plan if device == "v5e" else gpu_plan)(operands, product, model, tile)
        return fault(plan, operands, multiply)

    replace_kernel(device, run)
    with pytest.warns(UserWarning, match="failed a trial.*its result differs"):
        layer.trace()


@pytest.mark.filterwarnings("error")
def test_a_rotated_weight_is_tried_without_the_epilogue_that_xla_applies(replace_kernel):
    def record(operands, product, device, tile=None):
        seen.add((operands.x.dtype, operands.bias, product.epilogue))
        return sound(operands, product, device)

    seen = set()
    replace_kernel("v5e", record)
    small(format=Format("int4", rotate=True), has_bias=True, activation=jnp.tanh).trace()
    assert trial._run_miniature.cache_info().currsize == 1
    assert seen == {(np.dtype("float32"), None, Epilogue())}


def skip_transposing(_):
    return lambda codes, plan: codes.reshape(plan.words, plan.channels)


def stay_on_the_second_step(spec):
    def with_fault(array, plan, **block):
        if (made := spec(array, plan, **block)) is None:
            return None
        return made.replace(index_map=lambda *at: made.index_map(*at[:3], jnp.minimum(at[3], 1)))

    return with_fault


def first_output_s_bias(per_output):
    return lambda block, name, first, outer: per_output(block, name, first, 0 * outer)


def store_16_bits_doubled(store):
    return lambda ref, panel: store(ref, 2 * panel if panel.dtype.itemsize == 2 else panel)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("device", "layer", "place", "name", "plant"),
    [
        ("v5e", Layer(1, 1024, 128), "kernel", "_depth_first", skip_transposing),
        ("v5e", Layer(1, 8192, 128), "launch", "_spec", stay_on_the_second_step),
        (
            "sm_90",
            Layer(1, 128, 128, has_bias=True),
            "kernel",
            "Block._per_output",
            first_output_s_bias,
        ),
        ("sm_80", Layer(1, 128, 128), "stand_ins", "store_transposed", store_16_bits_doubled),
    ],
)
def test_a_fault_in_the_kernel_itself_is_caught(
    device, layer, place, name, plant, interpret, monkeypatch, normal
):
    owner = importlib.import_module(f"jaxquant.kernels.{interpret(device)}.{place}")
    *path, name = name.split(".")
    owner = functools.reduce(getattr, path, owner)
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    x, q, bias = layer.operands(normal)
    with pytest.warns(UserWarning, match="failed a trial.*its result differs"):
        y = layer(x, q, bias)
    assert_close(y, f64(x) @ decode(q) + (0 if bias is None else bias), 1e-2)


@pytest.mark.interpreted
@pytest.mark.filterwarnings("error:jaxquant")
@pytest.mark.parametrize("device", ["sm_90", "v5e"])
@pytest.mark.parametrize(
    "layer",
    [
        Layer(3, 300, 70, Format("int4", offset="float"), has_bias=True, activation=jnp.tanh),
        Layer(3, 300, 70, "nf4", "float16", transposed=True),
        Layer(3, 300, 70, "int8", "float32", compute="int8"),
        Layer(3, 128, 128, dtype="float32", stack=(3,)),
    ],
    ids=["epilogue", "transposed", "int8", "stack"],
)
def test_a_sound_kernel_passes(device, layer, interpret, normal):
    interpret(device)
    x, q, bias = layer.operands(normal)
    sums = f64(x) @ (decode(q).T if layer.transposed else decode(q))
    want = ACTIVATIONS[layer.activation](sums + (0 if bias is None else bias))
    assert_close(layer(x, q, bias), want, 0.02)
    assert trial._run_miniature.cache_info().currsize == 1
