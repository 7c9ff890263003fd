"""Whatever is said to open in transformers does, and gives the logits of the weights we wrote."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from transformers import conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.models.auto.configuration_auto import model_type_to_module_name

import jaxquant as jq
from harness.reference import assert_close, decode
from jaxquant import cli
from jaxquant.io.huggingface import architectures, names
from jaxquant.io.huggingface.architectures import ARCHITECTURES, PARTS, REARRANGED, Support
from tests.peers import tiny_architectures as tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CLAIM = "transformers opens too"
# These are in every sample. Each breaks a different assumption about names or classes.
USUAL = ("cohere", "falcon", "gpt2", "gpt_oss", "llama4", "llava", "mamba", "qwen3_moe", "t5")
KINDS = [
    pytest.param(kind, marks=() if kind in USUAL else pytest.mark.sweep) for kind in ARCHITECTURES
]
PLAIN_FLAGS = [
    *(f"--format int{bits}" for bits in range(2, 9)),
    "--format int4 --group-size 32 --method search",
    "--format int4 --group-size channel",
    "--format int8 --group-size tensor",
    "--format fp8_e4m3",
    "--format fp8_e4m3 --group-size tensor",
]
OTHER_FLAGS = [
    "--format int4 --offset int",
    "--format int8 --offset int --group-size tensor",
    "--format fp8_e4m3 --group-size 32",
    *(f"--format {name}" for name in ("mxfp4", "mxfp8", "nvfp4")),
]


class Trial:
    """A float model in a folder, from which quantized folders are made and compared."""

    def __init__(self, model, folder, capsys):
        self.folder, self.source, self.capsys = folder, folder / "floats", capsys
        model.save_pretrained(self.source)
        self.config = json.loads((self.source / "config.json").read_text())
        self.floats = safetensors.numpy.load_file(self.source / "model.safetensors")
        self.kinds = names.weight_kinds({name: w.shape for name, w in self.floats.items()})
        self.auto_class = tiny.auto_class(self.config["model_type"])
        self.output = folder / "quantized"

    def command(self, flags):
        """Whether it says that transformers opens the result."""
        cli.main(["quantize", str(self.source), str(self.output), *flags.split()])
        return CLAIM in self.capsys.readouterr().out

    def save(self, formats):
        """Experts are in int8, and the other linear layers and the head take turns at `formats`."""
        layers = [name for name, kind in self.kinds.items() if kind in ("linear", "head")]
        chosen = {name: formats[i % len(formats)] for i, name in enumerate(layers)}
        chosen |= {name: INT8 for name in layers if names.is_expert(name)}
        weights = jq.io.load_pretrained(self.source, format=lambda name, _: chosen.get(name))
        jq.io.save_pretrained(self.output, weights, config=self.config)

    def open(self, folder, **options):
        model, found = self.auto_class.from_pretrained(folder, output_loading_info=True, **options)
        return model, {name for kind in ("missing_keys", "mismatched_keys") for name in found[kind]}

    def check(self, tolerance=1e-5, inputs=None, **options):
        """Against the float model that has the values of the quantized weights."""
        values = {
            name: decode(w).astype(self.floats[name].dtype) if isinstance(w, jq.QArray) else w
            for name, w in jq.io.load_pretrained(self.output).items()
        }
        (reference := self.folder / "reference").mkdir(exist_ok=True)
        (reference / "config.json").write_text(json.dumps(self.config))
        values = {name: np.asarray(w, order="C") for name, w in values.items()}
        safetensors.numpy.save_file(values, reference / "model.safetensors", {"format": "pt"})
        (want, absent), (got, missing) = self.open(reference), self.open(self.output, **options)
        assert missing == absent
        logits = tiny.outputs(got, **inputs or {})
        assert_close(logits, tiny.outputs(want, **inputs or {}), 10 * tolerance)
        # Also for the layers that those inputs do not reach, such as a vision tower's.
        state = got.state_dict()
        for name, w in want.state_dict().items():
            if name not in absent and w.is_floating_point() and w.isfinite().all() and w.any():
                assert_close(state[name].float().numpy(), w.float().numpy(), tolerance)
        return logits

    def check_refused(self):
        with pytest.raises(OSError, match="no file named"):
            self.open(self.output)


INT8 = jq.Format("int8", group_size="channel")
INT4_OFFSET = jq.Format("int4", group_size="channel", offset="int")
MIXED = [jq.Format("int4", group_size="channel"), INT8, jq.Format("fp8_e4m3"), INT4_OFFSET, None]


@pytest.fixture
def trial(tmp_path, capsys):
    torch.set_num_threads(1)
    return lambda model: Trial(model, tmp_path, capsys)


def check_plain(trial):
    assert trial.command("--format int8")
    trial.check()
    for name, w in jq.io.load_pretrained(trial.output).items():
        if isinstance(w, jq.QArray):
            assert_close(decode(w), trial.floats[name], 0.02)


def check_one_format(trial):
    if not any(map(names.is_expert, trial.kinds)):
        assert trial.command("--format int4 --offset int --group-size channel")
        trial.check()
    for formats in ([INT8, None], [None, INT8]):
        trial.save(formats)
        trial.check()


def check_mixed(trial):
    for formats in (MIXED, [INT4_OFFSET, INT8]):  # The second leaves no layer a `weight`.
        trial.save(formats)
        trial.check()


@pytest.mark.parametrize("kind", KINDS)
def test_each_architecture_opens_or_is_refused(kind, trial):
    trial = trial(tiny.model(kind))
    support = architectures.support(trial.config)
    assert support == ARCHITECTURES[kind]
    if support == Support.FLOATS:
        assert not trial.command("--format int8")
        trial.check_refused()
    for check in (check_plain, check_one_format, check_mixed)[:support]:
        check(trial)
    if support < Support.MIXED_FORMATS:
        with pytest.raises(ValueError, match=r"is known to open|transposed"):
            trial.save(MIXED)


def test_each_part_that_is_listed_is_in_an_architecture_of_that_support():
    found = {}
    for kind, support in ARCHITECTURES.items():
        for part in set(architectures.part_types(tiny.settings(kind))) - ARCHITECTURES.keys():
            found[part] = max(found.get(part, support), support)
    assert {part: support for part, support in found.items() if support} == PARTS


def rearranged_kinds():
    """The model types for which transformers does more to a weight than rename it or stack it."""

    def rearranges(step):
        sources, targets = step.source_patterns, step.target_patterns
        if isinstance(step, WeightConverter):
            return not all(re.search(r"experts\.\*\.\w+\.weight$", name) for name in sources)
        is_kept = all(name.endswith("weight") for name in (*sources, *targets))
        return "weight" in sources[0] and not is_kept

    # A key is a model type, or a class, which counts for every model type of its package.
    package_of = {
        name: file.parent.name
        for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
        for name in re.findall(r"^class (\w+)", file.read_text("utf-8"), re.M)
    }
    conversions = conversion_mapping._build_checkpoint_conversion_mapping()
    keys = {key for key, steps in conversions.items() if any(map(rearranges, steps))}
    packages = {package_of[key] for key in keys & package_of.keys()}
    kinds = transformers.CONFIG_MAPPING.keys()
    return {kind for kind in kinds if kind in keys or model_type_to_module_name(kind) in packages}


def test_each_untested_architecture_that_transformers_rearranges_is_listed():
    assert rearranged_kinds() - ARCHITECTURES.keys() - PARTS.keys() == REARRANGED.keys()


@pytest.mark.sweep
@pytest.mark.parametrize("flags", PLAIN_FLAGS + OTHER_FLAGS)
@pytest.mark.parametrize("kind", ["llama", "llava", "qwen3_moe", "t5", "vit"])
def test_each_format(kind, flags, trial):
    trial = trial(tiny.model(kind))
    assert trial.command(flags) == (kind != "qwen3_moe" or flags in PLAIN_FLAGS)
    if (trial.output / "model.safetensors").exists():
        # The library decodes these in bfloat16.
        trial.check(2**-7 if flags.endswith(("mxfp4", "mxfp8", "nvfp4")) else 1e-5)
    else:
        trial.check_refused()


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_calibrated_mixed_widths(kind, trial, tmp_path):
    trial = trial(tiny.model(kind))
    options = ["--for", "vllm", "--bits", "6.5", "--tokens", "2048", "--workdir", tmp_path / "work"]
    cli.main(list(map(str, ["quantize", trial.source, trial.output, *options])))
    weights = jq.io.load_pretrained(trial.output).values()
    assert {w.format.element for w in weights if isinstance(w, jq.QArray)} == {"int4", "int8"}
    trial.check(2**-7)  # The library decodes in the scales' dtype.


def test_experts_in_nvfp4_are_not_said_to_open(trial):
    trial = trial(tiny.model("qwen3_moe"))
    assert not trial.command("--format nvfp4")
    trial.check_refused()


def test_int4_attention_with_int8_experts(trial):
    trial = trial(tiny.model("qwen3_moe"))
    trial.save(["int4"])
    trial.check()


def with_an_image(kind):
    """The changes to a model that shrink its images, and its inputs for a text with one."""
    torch.manual_seed(0)
    text = {"input_ids": torch.tensor([[3, 89, 90, 90, 90, 90, 1, 4]])}
    if kind == "llava":
        changes = {"vision_config": {"image_size": 28}}
        return changes, text | {"pixel_values": torch.randn(1, 3, 28, 28)}
    changes = {"vision_start_token_id": 89, "video_token_id": 91}
    image = {"pixel_values": torch.randn(16, 1176), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return changes, text | image | {"mm_token_type_ids": (text["input_ids"] == 90).int()}


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl", "vit", "llama"])
def test_int8_is_near_the_float_model_with_no_head_or_kept_packed(kind, trial):
    changes, inputs = with_an_image(kind) if kind in ("llava", "qwen2_5_vl") else ({}, {})
    model = tiny.model(kind, **changes)
    trial = trial(model)
    assert trial.command("--format int8")
    assert_close(trial.check(inputs=inputs), tiny.outputs(model, **inputs), 0.04)
    if kind == "llama":
        trial.auto_class = transformers.AutoModel
        trial.check()
    # As other programs do, this follows `targets` and `ignore`.
    trial.check(inputs=inputs, quantization_config=transformers.CompressedTensorsConfig())


def test_mixed_formats_with_no_head(trial):
    trial = trial(tiny.model("llama"))
    trial.save(MIXED)
    trial.auto_class = transformers.AutoModel
    trial.check()


@pytest.mark.parametrize(("width", "dtype"), [(96, torch.bfloat16), (100, torch.float16)])
def test_int8_in_16_bits_where_64_does_not_divide_a_row(width, dtype, trial):
    trial = trial(tiny.model("llama", intermediate_size=width).to(dtype))
    assert trial.command("--format int8")
    trial.check(2**-7)


def test_a_model_with_code_of_its_own(trial, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    trial = trial(model := tiny.model("llama"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    config = trial.config | {"model_type": "own", "auto_map": classes}
    (trial.source / "config.json").write_text(json.dumps(config))
    (trial.source / "base.py").write_text("from transformers import LlamaConfig, LlamaForCausalLM")
    (trial.source / "own.py").write_text(
        "from .base import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig): model_type = 'own'\n"
        "class Own(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    assert not trial.command("--format int8")
    got, missing = trial.open(trial.output, trust_remote_code=True)
    assert (type(got).__name__, missing) == ("Own", set())
    assert_close(tiny.outputs(got), tiny.outputs(model), 0.04)
