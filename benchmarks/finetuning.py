"""A step of `jaxquant finetune` on SmolLM2-135M, beside PEFT with bitsandbytes on the same base."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import jaxquant as jq
from benchmarks.language import MODEL
from jaxquant.kernels.tuning import median_seconds
from jaxquant.llm import text
from jaxquant.llm.finetuning import models
from jaxquant.llm.finetuning.batches import Batch
from jaxquant.llm.finetuning.trainer import Trainer

LENGTH, RANK, RATE, ROUNDS = 2048, 16, 3e-4, 3
DTYPES = ("bfloat16", "float32")


def our_step(base: Path, tokens: np.ndarray, dtype: str) -> Callable[[], float]:
    model = jq.llm.load(base)
    trainer = Trainer(model.architecture, rank=RANK, learning_rate=RATE, steps=100, dtype=dtype)
    frozen = trainer.on_devices(model.params)
    state, batch = trainer.start(frozen), Batch(tokens, np.arange(LENGTH)[None] > 0, 0 * tokens)

    def step() -> float:
        nonlocal state
        state, loss = trainer.step(state, frozen, batch)
        return float(loss)

    return step


def peft_step(base: Path, tokens: np.ndarray, dtype: str) -> Callable[[], float]:
    config = transformers.AutoConfig.from_pretrained(base)
    config.quantization_config["bnb_4bit_compute_dtype"] = dtype
    model = transformers.AutoModelForCausalLM.from_pretrained(base, config=config, dtype=dtype)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(model, lora).train()
    trained = [w for w in model.parameters() if w.requires_grad]
    optimizer, ids = torch.optim.AdamW(trained, RATE), torch.tensor(tokens).long()

    def step() -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main(prose: Path) -> None:
    model = jq.llm.load(MODEL)
    tokens = text.windows(model.tokenizer, prose, LENGTH)[:1].astype(np.int32)
    with tempfile.TemporaryDirectory() as scratch:
        models.write_base(model, base := Path(scratch, "base"))
        steps = {
            f"{library}, {dtype}": make(base, tokens, dtype)
            for library, make in {"PEFT": peft_step, "jaxquant": our_step}.items()
            for dtype in DTYPES
        }
        firsts = []
        for step in steps.values():
            start = time.perf_counter()
            firsts.append((step(), time.perf_counter() - start))
        seconds = median_seconds(list(steps.values()), ROUNDS)
    print(f"| A step of {LENGTH} tokens | Seconds | Speed | First step | First loss |")
    print("| --- " * 5 + "|")
    for name, own, (loss, first) in zip(steps, seconds, firsts, strict=True):
        speed = min(seconds[: len(DTYPES)]) / own
        print(f"| {name} | {own:.1f} | {speed:.2f}x | {first:.0f} s | {loss:.4f} |")
