import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxquant as jq
from harness.reference import assert_close, decode
from jaxquant import cli
from jaxquant.llm.finetuning import models
from jaxquant.llm.finetuning.trainer import Trainer
from tests.io.trees import DATA
from tests.llm import real_shapes, tiny_chat_model
from tests.llm.tiny_chat_model import END, LETTERS, START, conversation, spelled

OPTIONS = "--steps", 30, "--rank", 4, "--learning-rate", 0.02, "--dtype", "float32"
QUESTIONS = [a + b for a in LETTERS[:5] for b in LETTERS[:4]]


def finetune(*arguments):
    cli.main(["finetune", *map(str, (*arguments, *OPTIONS))])


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The model learns to answer "ok"."""
    folder = tmp_path_factory.mktemp("finetune")
    turns = ([("user", question), ("assistant", "ok")] for question in QUESTIONS)
    records = ({"messages": [{"role": r, "content": c} for r, c in own]} for own in turns)
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return tiny_chat_model.write(folder / "floats", eos_token_id=END), folder / "data.jsonl"


@pytest.fixture(scope="module")
def tuned(inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(inputs[0].with_name("cache")))
        finetune(*inputs, output := inputs[0].with_name("tuned"), "--merge")
    return output


def test_the_adapters_name_their_base_and_each_way_to_run_them_agrees(inputs, tuned, run):
    config = json.loads((tuned / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"]) == (str(tuned / "base"), 4)
    options = "--prompt", "ab", "--temperature", 0, "--tokens", 4
    assert run("run", inputs[0], *options) != "ok\n"
    assert run("run", inputs[0], "--adapter", tuned, *options) == "ok\n"

    tokens = np.array([conversation(spelled("ab"))])
    merged, *adapted = [
        jq.llm.load(tuned / "merged"),
        jq.llm.load(tuned),
        jq.llm.load(inputs[0], adapter=tuned),  # This gets the 4-bit base too.
        jq.llm.load(tuned / "base", adapter=tuned),
    ]
    assert not any(isinstance(w, jq.QArray) for w in merged.params.values())
    for model in adapted:
        assert_close(model.logits(model.params, tokens), merged.logits(merged.params, tokens), 1e-4)


def test_the_folder_can_move_but_takes_no_other_base(tuned, tmp_path):
    moved = shutil.copytree(tuned, tmp_path / "moved")
    assert jq.llm.load(moved).path == moved / "base"
    with pytest.raises(ValueError, match=r"trained on other weights.*moved/base.*--merge"):
        jq.llm.load(moved / "merged", adapter=moved)


def test_a_stopped_run_resumes_exactly(inputs, tuned, output, monkeypatch, capsys):
    sharded, batches = Trainer.sharded, iter(range(18))

    def until_stopped(trainer, batch):
        if next(batches, None) is None:
            raise KeyboardInterrupt
        return sharded(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "sharded", until_stopped)
        finetune(*inputs, output)
    with pytest.raises(SystemExit, match="a stopped run with another --length"):
        finetune(*inputs, output, "--length", 20)
    finetune(*inputs, output)
    name = "adapter_model.safetensors"
    assert (output / name).read_bytes() == (tuned / name).read_bytes()
    assert [path.name for path in output.glob(".*")] == [".jaxquant.json"]

    printed = capsys.readouterr().out
    assert "train on: 19, with 57 tokens to learn.\nExamples held out: 1." in printed
    assert "Resuming after step 12." in printed
    held_out = list(map(float, re.findall(r"held-out loss (\S+)", printed)))
    assert held_out[-1] < held_out[0] / 3


def test_a_finished_run_is_neither_repeated_nor_replaced(inputs, tuned, capsys, tmp_path):
    (other := tmp_path / "data.jsonl").write_text(inputs[1].read_text().replace('"ok"', '"no"'))
    with pytest.raises(SystemExit, match="a finished run with another data file"):
        finetune(inputs[0], other, tuned)
    finetune(*inputs, tuned)
    assert "already" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="a finished run with another --length"):
        finetune(*inputs, tuned, "--length", 20)


def test_a_quantized_model_is_its_own_base_and_devices_share_the_batch(
    tuned, output, run, tmp_path
):
    """There are too few texts to hold one out, so the first loss is that of them all."""
    base, texts = tuned / "base", ["abc", "defg", "hi", "jklmnopqrstu"]
    (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in texts))
    printed = run(
        "finetune", base, data, output, "--steps", 1, "--length", 12, "--dtype", "float16"
    )
    assert f"Steps of {jax.local_device_count()} x 12 tokens: 1." in printed
    assert "cut to 12 tokens: 1." in printed
    config = json.loads((output / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(base)
    assert not (output / "base").exists()

    model, rows = jq.llm.load(base), [[START, *spelled(text), END][:12] for text in texts]
    tokens = np.array([np.pad(row, (0, 12 - len(row))) for row in rows])
    want = jax.jit(model.loss)(
        model.params, tokens, np.array([np.arange(12) < len(row) for row in rows])
    )
    assert float(re.findall(r"training loss (\S+)", printed)[0]) == pytest.approx(float(want), 2e-3)


def test_nothing_is_written_before_the_data_is_checked(inputs, output, tmp_path):
    (data := tmp_path / "data.jsonl").write_text(inputs[1].read_text() + "\nnull")
    with pytest.raises(SystemExit, match="Line 21 of"):
        finetune(inputs[0], data, output)
    assert not output.exists()


def test_another_folder_is_not_written_into(inputs, tuned, output):
    with pytest.raises(SystemExit, match="is or holds the model"):
        finetune(*inputs, inputs[0])
    with pytest.raises(SystemExit, match="Name a new or empty folder"):
        finetune(*inputs, tuned / "merged")
    shutil.copytree(tuned / "merged", output / "base")
    with pytest.raises(SystemExit, match=r"it holds base\. Name a new"):
        finetune(*inputs, output)


def test_quantize_asks_for_the_merged_model(tuned, run, tmp_path):
    with pytest.raises(SystemExit, match=r"no whole model.*--merge"):
        run("quantize", tuned, tmp_path / "tuned.gguf")


def test_a_base_has_the_tensors_that_bitsandbytes_writes(tmp_path):
    def kinds(folder):
        files = (safetensors.numpy.load_file(file) for file in folder.glob("*.safetensors"))
        tensors = (item for own in files for item in own.items())
        return {(n.partition("up_proj")[2], a.dtype, a.ndim) for n, a in tensors if "up_proj" in n}

    floats = jq.llm.load(real_shapes.write("llama 3", tmp_path / "floats", intermediate_size=320))
    models.write_base(floats, tmp_path / "base")
    assert kinds(tmp_path / "base") == kinds(DATA / "bitsandbytes" / "nf4_double_sharded")
    name = "model.layers.1.mlp.up_proj.weight"
    want = jq.quantize(floats.params[name], jq.Format("nf4", double_quant=256), axis=1)
    assert_close(decode(jq.llm.load(tmp_path / "base").params[name]), decode(want))
