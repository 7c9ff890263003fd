"""`explain` on whole functions, among them two models that know nothing of jaxquant."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from tests.transform.checks import assert_runs

ASKED = "float compute), because it was asked for by name"


def rows_of(text):
    return [tuple(re.split(r"\s{2,}", line)) for line in text.splitlines()[:-1]]


def test_each_use_of_each_weight_has_a_line(normal):
    def fn(params, ids):
        x = params["table"][ids] @ params["table"].T @ params["float"] + params["bias"][None]
        return x @ (1 + params["scaled"]), x @ params["across"].T @ params["across"]

    params = {"float": normal(10, 64), "bias": normal(64)}
    shapes = {"table": (10, 64), "scaled": (64, 2), "across": (4, 64), "spare": (2, 2)}
    params |= {name: jq.quantize(normal(*s), "int4", axis=1) for name, s in shapes.items()}
    text = jq.explain(fn, params, np.arange(5), backend="jnp")
    tiled = "jnp (decode and dot, tile by tile, "
    assert rows_of(text) == [
        ("across", "4x64", tiled + ASKED),
        ("across", "4x64", tiled + ASKED.replace(")", ", transposed)")),
        ("float", "10x64", "not quantized"),
        ("scaled", "64x2", "dequantized for add"),
        ("spare", "2x2", "not used"),
        ("table", "10x64", "lookup, which decodes only the rows that it takes"),
        ("table", "10x64", tiled + ASKED),
    ]
    # Five rows, each of 640 + 2 * 256 multiply-adds on kernels, and 640 + 128 off them.
    assert text.splitlines()[-1].startswith("60.0% of the 9,600 multiply-adds")


def test_layers_fold_into_one_line_and_a_scan_counts_each_step(normal):
    def fn(params, x):
        for i, layer in enumerate(params["layers"]):
            x = x @ (abs(layer["w"]) if i == 3 else layer["w"])
        return lax.scan(lambda x, w: (x @ w, None), x, params["stack"])[0]

    q = jq.quantize(normal(10, 10), "int8")
    params = {"layers": [{"w": q}] * 12, "stack": jq.quantize(normal(8, 10, 10), "int8")}
    text = jq.explain(fn, params, normal(10))
    assert [row[0] for row in rows_of(text)] == ["layers/{0-2,4-11}/w", "layers/3/w", "stack"]
    assert "95.0% of the 2,000 multiply-adds" in text


def test_it_needs_only_shapes_and_runs_nothing():
    def fn(w, x, name):
        jax.debug.callback(pytest.fail, name)
        return x @ w

    w, x = jax.ShapeDtypeStruct((2**20, 2**20), "f4"), jax.ShapeDtypeStruct((2**20,), "f4")
    q = jax.eval_shape(lambda w: jq.quantize(w, "int4"), w)
    text = jq.explain(fn, q, x, "it ran", compute="int8")
    assert "int8 compute" in text
    assert f"All {2**40:,} multiply-adds" in text


def test_adapters_and_gradients(normal):
    q, x = jq.quantize(normal(64, 64), "nf4"), normal(4, 64)
    adapted = jq.lora.attach({"w": q}, jq.lora.init(jax.random.key(0), {"w": q}, rank=8))
    assert "80.0% of the 20,480" in jq.explain(lambda p, x: x @ p["w"], adapted, x)
    gradient = jax.grad(lambda w, x: jnp.sin(x @ w).sum(), 1)
    assert ["transposed" in use for *_, use in rows_of(jq.explain(gradient, q, x))] == [False, True]


def test_bad_arguments_are_named(normal):
    q, x = jq.quantize(normal(8, 8), "int4"), normal(8)
    with pytest.raises(TypeError, match="a function and its arguments, or two operands"):
        jq.explain(x, q, x)
    with pytest.raises(ValueError, match="compute='int4'"):
        jq.explain(jnp.dot, q, x, compute="int4")


def decoder(params, tokens):
    """Attention with fused projections, then one layer of each usual kind of experts."""
    x = params["embedding"][tokens]
    for layer, mix in zip(params["layers"], (looked_up_experts, sorted_experts), strict=True):
        qkv = x @ jnp.concatenate([layer["q"], layer["k"], layer["v"]], axis=-1)
        heads = [part.reshape(len(x), 2, -1) for part in jnp.split(qkv, 3, axis=-1)]
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ layer["out"]
        gates, ids = lax.top_k(jax.nn.softmax(x @ layer["router"]), 2)
        x += (mix(layer, x, ids) * gates[..., None]).sum(1)
    return x @ params["head"]


def looked_up_experts(layer, x, ids):
    hidden = jax.nn.silu(jnp.einsum("td,tkdf->tkf", x, layer["up"][ids]))
    return jnp.einsum("tkf,tkfd->tkd", hidden, jnp.take(layer["down"], ids, axis=0))


def sorted_experts(layer, x, ids):
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=4)
    hidden = jax.nn.silu(lax.ragged_dot(x[order // 2], layer["up"], sizes))
    return lax.ragged_dot(hidden, layer["down"], sizes)[jnp.argsort(order)].reshape(*ids.shape, -1)


def test_every_weight_of_a_mixture_of_experts_is_on_a_kernel(backend, normal):
    shapes = dict.fromkeys(("q", "k", "v", "out"), (64, 64))
    shapes |= {"router": (64, 4), "up": (4, 64, 96), "down": (4, 96, 64)}
    layers = [{name: normal(*shape) / 8 for name, shape in shapes.items()} for _ in range(2)]
    params = {"embedding": normal(50, 64), "layers": layers, "head": normal(64, 50) / 8}
    tokens = np.array([3, 1, 4, 1, 5, 9])
    q = jq.quantize_params(decoder, params, tokens, format="int4", embeddings=True)
    uses = {path: use for path, _, use in rows_of(jq.explain(decoder, q, tokens, backend=backend))}
    assert uses.pop("embedding").startswith("lookup")
    assert uses.pop("attention").startswith("XLA" if backend == "jnp" else "native")
    assert all(use.startswith(backend) for use in uses.values())
    assert "routed" in uses["layers/0/down"]
    assert "ragged" in uses["layers/1/down"]
    assert_runs(decoder, q, tokens, kernels=15, dequantizes=1, grad=False, backend=backend)


def resnet(params, images):
    def convolve(x, w, stride=1):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=layout)

    x = jax.nn.relu(convolve(images, params["stem"], 2))
    for block in params["blocks"]:
        y = jax.nn.relu(convolve(x, block["reduce"]))
        y = convolve(jax.nn.relu(convolve(y, block["middle"], 2)), block["expand"])
        x = jax.nn.relu(y + convolve(x, block["shortcut"], 2))
    return x.mean((1, 2)) @ params["head"]


def test_every_weight_of_a_resnet_is_on_a_kernel(backend, normal):
    shapes = {"reduce": (1, 1, 32, 8), "middle": (3, 3, 8, 8), "expand": (1, 1, 8, 32)}
    shapes["shortcut"] = (1, 1, 32, 32)
    blocks = [{name: normal(*shape) / 6 for name, shape in shapes.items()}]
    params = {"stem": normal(7, 7, 3, 32) / 12, "blocks": blocks, "head": normal(32, 10) / 6}
    images = normal(2, 16, 16, 3)
    q = jq.quantize_params(resnet, params, images, format="int8")
    text = jq.explain(resnet, q, images, backend=backend)
    assert [use.split()[0] for *_, use in rows_of(text)] == [backend] * 6
    assert text.splitlines()[-1].startswith("All ")
    assert_runs(resnet, q, images, kernels=6, backend=backend)
