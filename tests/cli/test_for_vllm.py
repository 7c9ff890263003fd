"""The folders that are written for vLLM keep to the rules in its source. vLLM is not run."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

import jaxquant as jq
from harness.reference import decode, relative_error
from jaxquant.io.huggingface.vllm_limits import why_not_vllm
from tests.cli.test_calibrate import bytes_on_disk
from tests.cli.test_quantize import change_tensors, write_tensors
from tests.llm import real_shapes

FUSED = ("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("llama", "fp8_e4m3 --group-size 32", "and not in groups"),
        ("llama", "int8 --group-size tensor", "or a channel, and not 'tensor'"),
        ("llama", "int4 --group-size 16", "or a channel, and not 16"),
        ("llama", "int8 --offset int", "no other integers"),
        ("llama", "int3", "no other integers"),
        ("llama", "nf4", "compressed-tensors cannot express"),
        ("qwen3_moe", "fp8_e4m3", "no experts in FP8"),
    ],
)
def test_a_format_that_vllm_lacks_is_refused(name, flags, reason, tmp_path, output, run):
    source = real_shapes.write(name, tmp_path / "floats")
    with pytest.raises(SystemExit, match=f"cannot be written for vLLM.*{reason}"):
        run("quantize", source, output, "--for", "vllm", "--format", *flags.split())
    assert not output.exists()


def test_without_the_option_it_says_that_the_folder_is_not_for_vllm(floats, output, run):
    options = "quantize", floats, output, "--format", "int8", "--group-size"
    assert "It is not for vLLM, since" in run(*options, "tensor")
    assert "vLLM" not in run(*options, "32")


def test_groups_are_made_to_divide_the_rows(floats, output, run):
    run("quantize", floats, output, "--for", "vllm", "--format", "int4")
    (group,) = jq.llm.load(output).config["quantization_config"]["config_groups"].values()
    assert group["weights"]["group_size"] == 32


@pytest.mark.parametrize(
    "pair",
    [
        ("a.q_proj", "a.v_proj"),
        ("a.gate_proj", "a.up_proj"),
        ("a.experts.0.up_proj", "a.experts.1.down_proj"),
    ],
)
@pytest.mark.parametrize("other", [jq.Format("int8"), None])
def test_layers_that_it_joins_need_one_format(pair, other):
    def reason(first, second):
        shape = (8, 128)
        return why_not_vllm(
            {f"{first}.weight": (shape, jq.Format("int4")), f"{second}.weight": (shape, other)}
        )

    assert "needs one format" in reason(*pair)
    assert reason(pair[0], pair[1].replace("a.", "b.", 1)) is None


def assert_vllm_reads_the_weights(folder, floats, tolerance):
    """vLLM gives the parts of a fused NVFP4 layer the largest of their global scales."""
    weights = jq.io.load_pretrained(folder)
    for parts in FUSED:
        names = [f"model.layers.1.{part}_proj.weight" for part in parts]
        own = [float(weights[name].block_scales[0]) for name in names]
        for name, scale in zip(names, own, strict=True):
            theirs = decode(weights[name]) * min(own) / scale  # The file holds the reciprocals.
            assert relative_error(theirs, floats[name]) < tolerance


@pytest.fixture
def uneven(floats):
    gains = {"k_proj": 7.7, "up_proj": 0.3}
    change_tensors(floats, lambda t: {n: w * gains.get(n.split(".")[-2], 1) for n, w in t.items()})
    return safetensors.numpy.load_file(floats / "model.safetensors")


def test_joined_nvfp4_layers_share_their_global_scale(floats, uneven, output, run):
    run("quantize", floats, output, "--format", "nvfp4")
    assert_vllm_reads_the_weights(output, uneven, 0.11)


def test_nvfp4_layers_that_cannot_be_joined_are_still_written(tmp_path, output, run, normal):
    tensors = {"a.q_proj.weight": normal(8, 32), "a.k_proj.weight": normal(8, 64)}
    run(
        "quantize",
        write_tensors(tmp_path / "in", tensors, model_type="llama"),
        output,
        "--format",
        "nvfp4",
    )
    for name, q in jq.io.load_pretrained(output).items():
        assert relative_error(decode(q), tensors[name]) < 0.12


def test_save_pretrained_gives_them_one_too(floats, uneven, output):
    weights = jq.io.load_pretrained(
        floats, format=lambda name, _: "nvfp4" if "proj" in name else None
    )
    config = json.loads((floats / "config.json").read_text())
    with pytest.warns(UserWarning, match="one global scale.* and 5 more") as caught:
        jq.io.save_pretrained(output, weights, config=config)
    assert caught[0].filename == __file__
    assert_vllm_reads_the_weights(output, uneven, 0.115)


def test_a_budget_that_it_cannot_meet_is_refused(floats, output, run):
    with pytest.raises(SystemExit, match=r"bits=3\.0 cannot be met"):
        run("quantize", floats, output, "--for", "vllm", "--bits", "3")


@pytest.mark.slow
def test_calibration_mixes_only_what_vllm_takes(tmp_path, output, run):
    source = real_shapes.write("qwen3_moe, stacked", tmp_path / "floats", "bfloat16")
    assert "for vLLM and transformers" in run(
        "quantize", source, output, "--for", "vllm", "--size", "540kB"
    )
    assert bytes_on_disk(output) <= 540_000
    formats = {
        n: w.format for n, w in jq.llm.load(output).params.items() if isinstance(w, jq.QArray)
    }
    assert {fmt.element for fmt in formats.values()} == {"int4", "int8"}
    assert not any(re.search(r"embed|mlp\.gate\.", name) for name in formats)
    for joined in (r"0\.self_attn\.[qkv]_", r"1\.self_attn\.[qkv]_", "experts"):
        assert len({fmt for name, fmt in formats.items() if re.search(joined, name)}) == 1
    assert {np.dtype(fmt.scale_dtype).name for fmt in formats.values()} == {"bfloat16"}
