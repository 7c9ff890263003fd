"""The arguments and results of `quantize_params`, `quantized` and `report`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from harness import reference
from harness.reference import assert_close
from jaxquant.calibration import progress
from tests.transform.checks import is_quantized


def model(params, ids):
    x = params["table"][ids] + params["bias"][None]
    for layer in params["layers"]:
        x = params["activation"](x @ layer["w"])
    return x


@pytest.fixture
def params(normal):
    return {
        "table": normal(10, 64),
        "bias": normal(64),
        "layers": [{"w": normal(64, 64) / 8}, {"w": jnp.asarray(normal(64, 4), jnp.bfloat16)}],
        "activation": jnp.tanh,
        "counts": np.ones((2, 2), np.int32),
        "key": jax.random.key(0),
    }


IDS = np.array([1, 2, 3])


def test_only_weights_are_quantized_and_the_rest_is_kept(params):
    qparams = jq.quantize_params(model, params, IDS, format="int4")
    assert [layer["w"].dtype for layer in qparams["layers"]] == [jnp.float32, jnp.bfloat16]
    assert all(is_quantized(layer["w"]) for layer in qparams["layers"])
    assert all(qparams[name] is params[name] for name in params if name != "layers")
    assert not is_quantized(params["layers"][0]["w"])


def test_a_function_chooses_each_format(params):
    asked = []

    def choose(path, leaf):
        asked.append((path, leaf.shape))
        return None if leaf.shape[1] == 4 else "nf4"

    first, last = jq.quantize_params(model, params, IDS, format=choose)["layers"]
    assert asked == [("layers/0/w", (64, 64)), ("layers/1/w", (64, 4))]
    assert first["w"].format == jq.Format("nf4")
    assert last["w"] is params["layers"][1]["w"]


def test_it_needs_only_shapes(normal):
    def quantize(w):
        x = jax.ShapeDtypeStruct((2, 64), jnp.float32)
        return jq.quantize_params(lambda w, x: x @ w.T, w, x, format="int4")

    w = normal(8, 64)
    assert jax.eval_shape(quantize, w).axis == 1
    assert reference.relative_error(reference.decode(jax.jit(quantize)(w)), w) < 0.12


def test_the_commonest_use_decides_and_a_stack_shares_no_scales(normal):
    def fn(w, x):
        return x @ w[0], x @ w[0].T, x @ w[1].T

    fmt = jq.Format("int8", group_size="tensor")
    q = jq.quantize_params(fn, normal(2, 8, 8), normal(3, 8), format=fmt)
    assert (q.axis, q.scales.size) == (2, 2)


def test_a_jitted_model_can_be_quantized_twice(normal):
    fn = jax.jit(lambda w, x: x @ w)
    for name in ("int4", "int8"):
        assert (
            jq.quantize_params(fn, normal(8, 8), normal(3, 8), format=name).format.element == name
        )


def test_long_work_shows_progress(params, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_PROGRESS_BAR", 1000)
    jq.quantize_params(model, params, IDS, format="int4")
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_PROGRESS_BAR", 0)
    jq.quantize_params(model, params, IDS, format="int4")
    assert "Quantizing" in capsys.readouterr().err


def test_finding_no_weight_warns(normal):
    w = normal(8, 8)
    with pytest.warns(UserWarning, match="Nothing was quantized"):
        jq.quantize_params(lambda _, x: x @ w, {"w": w}, normal(3, 8), format="int4")


def test_bad_arguments_are_named(params):
    qparams = jq.quantize_params(model, params, IDS, format="int4")
    with pytest.raises(TypeError, match="already quantized at 'layers/0/w'"):
        jq.quantize_params(model, qparams, IDS, format="int4")
    with pytest.raises(ValueError, match=r"format='int9'.*nf4"):
        jq.quantize_params(model, params, IDS, format="int9")
    with pytest.raises(TypeError, match=r"'layers/0/w', format=True"):
        jq.quantize_params(model, params, IDS, format=lambda path, leaf: True)
    with pytest.raises(TypeError, match="fn must be"):
        jq.quantize_params(params, model, IDS, format="int4")
    with pytest.raises(TypeError, match="fn must be"):
        jq.quantized(qparams)
    with pytest.raises(ValueError, match="compute='fp8'"):
        jq.quantized(model, compute="fp8")


def test_only_arrays_are_traced(normal):
    config = object()

    def fn(x, repeats, *, w, flip, settings):
        assert settings is config
        for _ in range(repeats):
            x = x @ (w.T if flip else w)
        return {"y": x, "label": "done", "nothing": None}

    x, q = normal(3, 8), jq.quantize(normal(8, 8), "int8")
    result = jq.quantized(fn)(x, 2, w=q, flip=True, settings=config)
    assert (result["label"], result["nothing"]) == ("done", None)
    assert_close(result["y"], x @ reference.decode(q).T @ reference.decode(q).T)


def test_float_parameters_pass_through(params):
    assert_close(jq.quantized(model)(params, IDS), model(params, IDS))


def test_it_is_traced_once_under_jit(normal):
    chex.clear_trace_counter()
    run = jax.jit(jq.quantized(chex.assert_max_traces(lambda w, x: x @ w, n=1)))
    for _ in range(2):
        x, q = normal(3, 8), jq.quantize(normal(8, 8), "int8")
        assert_close(run(q, x), x @ reference.decode(q))


def test_a_changed_argument_must_be_returned(normal):
    def update(w, state):
        state["x"] = state["x"] @ w
        return state

    x, q = normal(3, 8), jq.quantize(normal(8, 8), "int8")
    assert_close(jq.quantized(update)(q, {"x": x})["x"], x @ reference.decode(q))
    with pytest.raises(ValueError, match="changed its argument at 'args/1/x'"):
        jq.quantized(lambda w, state: update(w, state)["x"].sum())(q, {"x": x})


def test_float_leaves_beside_frozen_weights_get_gradients(params):
    qparams = jq.quantize_params(model, params, IDS, format="int8")

    def gradient(fn, tree):
        return jax.grad(lambda bias: fn(tree | {"bias": bias}, IDS).sum())(params["bias"])

    # The kernels do not round the last weight to its dtype, which is bfloat16.
    floats = jax.tree.map(
        lambda a: reference.decode(a) if is_quantized(a) else a, qparams, is_leaf=is_quantized
    )
    assert_close(gradient(jq.quantized(model), qparams), gradient(model, floats))


def test_report(params):
    qparams = jq.quantize_params(model, params, IDS, format="int4")
    lines = {line.split()[0]: line for line in jq.report(params, qparams).splitlines()}
    error = reference.relative_error(
        reference.decode(qparams["layers"][0]["w"]), params["layers"][0]["w"]
    )
    assert lines["layers/0/w"].split()[1:6] == ["64x64", "16,384", "2,304", "4.50", f"{error:.2%}"]
    assert lines["layers/0/w"].endswith("Format('int4', group_size=64), axis=0")
    assert "fewer than two axes" in lines["bias"]
    assert "not float32" in lines["counts"]
    assert "no matrix product" in lines["table"]
    assert lines["total"].split()[1:3] == ["19,736", "5,288"]


def test_report_needs_matching_trees(params):
    qparams = jq.quantize_params(model, params, IDS, format="int4")
    with pytest.raises(ValueError, match=r"differ at \['bias'\]"):
        jq.report(params | {"bias": None}, qparams)
    with pytest.raises(ValueError, match=r"'bias' has shape \(3,\)"):
        jq.report(params | {"bias": np.ones(3)}, qparams)
    with pytest.raises(TypeError, match="float parameters first"):
        jq.report(qparams, params)


def test_options_that_would_do_nothing_are_warned_of(normal):
    w, x = normal(64, 8), normal(2, 64)
    with pytest.warns(UserWarning, match="compute='int8' does nothing.*no argument holds a QArray"):
        assert_close(jq.quantized(jnp.dot, compute="int8")(x, w), x @ w, 1e-5)
    with pytest.warns(UserWarning, match=r"`format` returned None for every weight.*\['w'\]"):
        jq.quantize_params(lambda p, x: x @ p["w"], {"w": w}, x, format=lambda path, w: None)
