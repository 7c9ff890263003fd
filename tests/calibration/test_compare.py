"""`compare` against float64 NumPy."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from harness.reference import decode
from tests.llm import tiny_model


def given(which, pair):
    """A model that returns the first of a pair in float, and the second when quantized."""
    return pair[which]


def compare_outputs(*pairs, **options):
    return jq.compare(given, 0, 1, [(pair,) for pair in pairs], **options)


def log_softmax(a):
    a = np.asarray(a, np.float64)
    return a - np.logaddexp.reduce(a, axis=-1, keepdims=True)


def divergence(a, b):
    p, q = log_softmax(a), log_softmax(b)
    with np.errstate(invalid="ignore"):
        return np.where(p > -np.inf, np.exp(p) * (p - q), 0).sum(-1)


def relative_error(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return np.linalg.norm(b - a) / np.linalg.norm(a)


def mlp(params, x):
    return jnp.tanh(x @ params["up"]) @ params["down"]


@pytest.fixture
def pair(normal):
    a = 2 * normal(3, 5, 8)
    return a, a + normal(3, 5, 8)


def test_batches_of_different_sizes_count_by_their_positions(normal):
    params = {"up": normal(64, 32) / 8, "down": normal(32, 10)}
    qparams = {name: jq.quantize(w, "int3") for name, w in params.items()}
    xs = [normal(2, 64), normal(0, 64), normal(38, 64)]
    x = np.concatenate(xs).astype(np.float64)
    a = np.tanh(x @ params["up"]) @ params["down"]
    b = np.tanh(x @ decode(qparams["up"])) @ decode(qparams["down"])
    agreement = (a.argmax(-1) == b.argmax(-1)).mean()
    assert agreement < 1
    places = [(batch, (row,)) for batch, rows in enumerate(xs) for row in range(len(rows))]

    result = jq.compare(mlp, params, qparams, ((x,) for x in xs), distance="kl")
    assert result.distance == pytest.approx(divergence(a, b).mean(), 1e-4)
    assert (result.agreement, result.positions) == (pytest.approx(agreement), 40)
    assert result.worst[:2] == places[divergence(a, b).argmax()]
    assert result.worst.distance == pytest.approx(divergence(a, b).max(), 1e-4)
    assert result.perplexity is None

    result = compare_outputs((a[:2], b[:2]), (a[2:], b[2:]))
    assert result.distance == pytest.approx(relative_error(a, b), 1e-5)
    assert result.agreement == pytest.approx(agreement)
    assert result.worst.index == places[np.square(b - a).sum(-1).argmax()][1]

    result = compare_outputs(
        (a[:2], b[:2]), (a[2:], b[2:]), distance=lambda a, b: np.abs(np.asarray(b - a)).mean()
    )
    assert result.distance == pytest.approx(np.abs(b - a).mean(), 1e-5)


def test_the_table_of_a_classifier_shows_its_top_choice_without_being_asked():
    a = np.float32([[3, 4], [4, 3], [0, 5], [5, 0]])
    assert str(compare_outputs((a, a[[0, 0, 2, 3]]))).splitlines() == [
        "Relative error   14.1%  over 4 positions",
        "Same top choice  75.0%  changed at 1 of them",
        "Worst position   28.3%  batch 0, at [1]",
    ]


@pytest.mark.parametrize("noise", [0, 1e-4, 0.1, 100])
def test_the_divergence_is_accurate_at_any_size(noise, normal):
    a = 3 * normal(2, 150_000)
    b = a + noise * normal(*a.shape)
    result = compare_outputs((a, b), distance="kl")
    assert result.distance == pytest.approx(divergence(a, b).mean(), rel=1e-3, abs=0)


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_classes_that_are_ruled_out_change_nothing(lowest, pair):
    a, b = pair
    a[..., :2] = b[..., :2] = lowest
    rest = a[..., 2:], b[..., 2:]
    assert compare_outputs(pair).distance == pytest.approx(relative_error(*rest), 1e-5)
    result = compare_outputs(pair, distance="kl")
    assert result.distance == pytest.approx(divergence(*rest).mean(), 1e-5)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_relative_error_does_not_overflow(size, pair):
    result = compare_outputs(tuple(size * a for a in pair))
    assert result.distance == pytest.approx(relative_error(*pair), 1e-5)


@pytest.mark.parametrize("distance", ["mse", "kl"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_stay_visible(value, distance, pair):
    a, broken = pair[0], pair[0].copy()
    broken[1, 2, a[1, 2].argmax()] = value
    result = compare_outputs((a, a), (a, broken), distance=distance)
    assert (result.distance, result.not_finite, result.worst[:2]) == (np.inf, 1, (1, (1, 2)))
    assert result.agreement == pytest.approx(29 / 30)
    assert "NaN or infinity" in str(result)
    broken[1, 2] = value
    with pytest.raises(ValueError, match=r"float model's output on batch 0 .* at \[1, 2\]"):
        compare_outputs((broken, a), distance=distance)


def test_padding_is_left_out(pair, normal):
    a, b = pair
    tokens = np.array([[1, 2, 3, 4, 5], [6, 7, 1, -1, -1], [-1, -1, -1, 2, 3]])
    real = tokens >= 0
    a[~real] = np.nan

    def run(**options):
        model, batches = lambda which, tokens, pair: pair[which], [(tokens, pair)]
        return jq.compare(model, 0, 1, batches, mask=lambda tokens, _: tokens >= 0, **options)

    result = run(distance="kl", next_token=True)
    assert result.distance == pytest.approx(divergence(a[real], b[real]).mean(), 1e-5)
    assert result.positions == 10
    rows, columns = np.nonzero(real[:, :-1] & real[:, 1:])
    for logits, found in ((a, result.float_perplexity), (b, result.perplexity)):
        scores = log_softmax(logits[rows, columns])[np.arange(7), tokens[rows, columns + 1]]
        assert found == pytest.approx(np.exp(-scores.mean()), 1e-5)
    assert run().distance == pytest.approx(relative_error(a[real], b[real]), 1e-5)
    largest = run(distance=lambda a, b: abs(b - a).max()).distance
    assert largest == pytest.approx(abs(b - a)[real].max())


def test_only_a_model_that_is_known_to_predict_tokens_has_a_perplexity(tmp_path):
    model = jq.llm.load(tiny_model.write(tmp_path))
    tokens = np.array([[3, 1, 4, 1, 5, 9]])
    logits = jax.jit(model.logits)
    scores = log_softmax(logits(model.params, tokens))[0, np.arange(5), tokens[0, 1:]]
    result = jq.compare(logits, model.params, model.params, [(tokens,)])
    assert result.perplexity == pytest.approx(np.exp(-scores.mean()), 1e-5)
    tagger, table = lambda table, tokens: table[tokens], np.eye(32, dtype=np.float32) - 1
    assert jq.compare(tagger, table, table, [(tokens,)], distance="kl").perplexity is None


def test_each_output_of_a_tree_is_judged(pair):
    def outputs(a):
        return {"logits": a, "large": 1000 * pair[0], "ids": a.argmax(-1), "name": "x", "no": None}

    result = compare_outputs(tuple(map(outputs, pair)))
    agreement = pytest.approx((pair[0].argmax(-1) == pair[1].argmax(-1)).mean())
    assert result.outputs == {
        "ids": (None, agreement),
        "large": (0, 1),
        "logits": (pytest.approx(relative_error(*pair), 1e-5), agreement),
    }
    assert result.worst.output == "logits"
    assert str(result).split("\n\n")[1].splitlines()[-1].split() == ["large", "0%", "100.0%"]


def test_a_loss_beside_the_logits_leaves_their_agreement(pair):
    result = compare_outputs(tuple((a, a.mean(keepdims=True)[0, 0]) for a in pair))
    assert result.agreement == pytest.approx((pair[0].argmax(-1) == pair[1].argmax(-1)).mean())


def test_one_batch_of_logits_may_look_like_probabilities():
    assert compare_outputs((LOGITS / 6,) * 2, PAIR, distance="kl").distance == 0


def test_integer_outputs_are_compared_exactly():
    a = np.arange(2**30, 2**30 + 8, dtype=np.int32).reshape(2, 4)
    result = compare_outputs((a, a + np.eye(2, 4, 3, np.int32)))
    assert (result.distance, result.agreement, result.worst.index) == (1 / 8, 7 / 8, (0, 3))


def test_one_number_for_each_example_is_no_choice_among_classes():
    a, b = np.float32([[1, 2, 3], [1, 4, 3]])
    result = compare_outputs((a, b))
    assert (result.agreement, result.positions, result.worst.index) == (None, 3, (1,))
    assert jq.compare(lambda p, x: p, a, b, [(np.ones(7),)]).agreement == 0


def test_outputs_are_freed_and_a_shape_is_traced_once(pair):
    seen, traces = [], []

    def model(which, pair):
        traces.append(which)
        return pair[which]

    def distance(a, b):
        assert not any(reference() is not None for reference in seen)
        seen.extend(map(weakref.ref, (a, b)))
        return 0

    jq.compare(model, 0, 1, [(pair,)] * 3, distance=distance)
    assert (len(seen), traces) == (6, [0, 1])


def test_mapped_bfloat16_weights_with_an_adapter(normal, tmp_path):
    w = np.memmap(tmp_path / "w", jnp.bfloat16, "w+", shape=(64, 8))
    w[:], x = normal(64, 8), normal(4, 64)
    w.flags.writeable = False
    q = {"w": jq.quantize(np.float32(w), "int8")}
    adapters = jax.tree.map(lambda a: normal(*a.shape) / 8, jq.lora.init(jax.random.key(0), q))
    adapted = decode(q["w"]) + adapters["w"].a @ adapters["w"].b
    result = jq.compare(
        lambda p, x: x @ p["w"], {"w": w}, jq.lora.attach(q, adapters), [(x,)], costliest=3
    )
    expected = relative_error(x @ np.float64(w), x @ adapted)
    assert result.distance == pytest.approx(expected, 1e-4)
    assert result.costliest == {"w": pytest.approx(expected, 0.01)}


def test_the_options_of_quantized_apply_to_the_quantized_model_alone(normal):
    w, x = np.float32(np.sign(normal(8, 64))), normal(8, 64)
    q = jq.quantize(w, "int8", axis=1)

    def product(w, x):
        return x @ w.T

    assert jq.compare(product, w, q, [(x,)]).distance < 1e-3
    assert 1e-3 < jq.compare(product, w, q, [(x,)], compute="int8").distance < 0.02

    def step(w, cache, x):
        return lax.dynamic_update_slice(cache, x, (0, 0))

    cache = jq.zeros_like(x, "int4", axis=1)
    result = jq.compare(step, w, w, [(cache, x)], state_argnums=1)
    rounded = decode(jq.quantize(x, "int4", axis=1))
    assert result.distance == pytest.approx(relative_error(x, rounded), 1e-4)


def undifferentiable(a, b):
    return np.linalg.norm(np.asarray(b - a)) / np.linalg.norm(np.asarray(a))


@pytest.mark.parametrize(
    ("distance", "reference"),
    [
        ("kl", lambda a, b: divergence(a, b).mean()),
        ("mse", relative_error),
        (lambda a, b: jnp.square(b - a).mean(), lambda a, b: np.square(b - a).mean()),
        (undifferentiable, relative_error),
    ],
)
def test_the_costliest_weights_are_those_that_matter_at_the_output(distance, reference, normal):
    weights, x, traces = [normal(16, 16) / 4 for _ in range(12)], normal(64, 16), []
    gains = [1, 1, 1, 6, 1, 1, 1, 1, 1, 1, 1, 3]

    def model(weights, x):
        traces.append(1)
        return sum(gain * x @ w for gain, w in zip(gains, weights, strict=True)) / 8

    def alone(i):
        changed = [decode(qweights[i]) if j == i else w for j, w in enumerate(weights)]
        return reference(model(weights, np.float64(x)), model(changed, np.float64(x)))

    qweights = [jq.quantize(w, "int4") for w in weights]
    result = jq.compare(model, weights, qweights, [(x,)], distance=distance, costliest=2)
    assert len(traces) == 2
    assert list(result.costliest.items()) == [
        (str(i), pytest.approx(alone(i), 1e-3)) for i in (3, 11)
    ]
    assert str(result).splitlines()[-2].split()[0] == "3"


def test_the_weight_that_makes_a_nan_is_the_costliest():
    weights = list(np.ones((8, 2), np.float32))
    changed = [w * (np.nan if i == 7 else 1.1) for i, w in enumerate(weights)]
    assert jq.compare(sum, weights, changed, [()], costliest=1).costliest == {"7": np.inf}


LOGITS = np.float32([[1, 2, 3], [3, 2, 1]])
PAIR = (LOGITS, LOGITS)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no batches"),
        (3, {}, "must be an iterable"),
        ([LOGITS], {}, "item 0 is ndarray"),
        ([((LOGITS[:0],) * 2,)], {}, "every batch is empty"),
        ([(("a", "b"),)], {}, "no array of numbers"),
        ([((LOGITS, LOGITS.T),)], {}, "with params, but"),
        ([((jax.ShapeDtypeStruct((2,), "f4"),) * 2,)], {}, "needs real values"),
        ([(PAIR,)], {"distance": "l1"}, "distance='l1' is not allowed"),
        ([(PAIR,)], {"distance": jnp.subtract}, "must return one number"),
        ([((PAIR, PAIR),)], {"distance": "kl"}, "one array of logits"),
        ([((LOGITS / 6,) * 2,)], {"distance": "kl"}, "returns probabilities"),
        ([(PAIR,)], {"mask": LOGITS > 0}, "mask must be a function"),
        ([(PAIR,)], {"mask": lambda _: np.ones(3)}, r"mask has shape \(3,\)"),
        ([(PAIR,)], {"next_token": True}, "integer tokens"),
        ([(PAIR,)], {"costliest": -1}, "use a count"),
        ([(PAIR,)], {"compute": "int4"}, "compute='int4'"),
    ],
)
def test_bad_arguments_are_named(batches, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jq.compare(given, 0, 1, batches, **options)


def test_trees_that_do_not_fit_are_named():
    q = jq.quantize(LOGITS, "int8")
    with pytest.raises(TypeError, match="float parameters first"):
        jq.compare(jnp.dot, q, LOGITS, [(LOGITS.T,)])
    with pytest.raises(ValueError, match="differ at 'extra'"):
        jq.compare(mlp, {"w": LOGITS}, {"w": q, "extra": q}, [(LOGITS,)], costliest=1)


def test_a_generator_may_refill_one_buffer(normal):
    params, data = {"w": normal(64, 8)}, [normal(4, 64), np.ones((4, 64), np.float32)]
    qparams, buffer = {"w": jq.quantize(params["w"], "int4")}, np.empty((4, 64), np.float32)

    def refilled():
        for x in data:
            buffer[...] = x
            yield (buffer,)

    result = jq.compare(lambda p, x: x @ p["w"], params, qparams, refilled(), costliest=1)
    x = np.concatenate(data).astype(np.float64)
    want = relative_error(x @ params["w"], x @ np.asarray(jq.dequantize(qparams["w"])))
    assert result.costliest["w"] == pytest.approx(want, 1e-3)
