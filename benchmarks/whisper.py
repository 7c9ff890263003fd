"""The speech recognizer Whisper-tiny in plain JAX, and its inputs for a recording."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax
import scipy.io.wavfile
import scipy.signal

from benchmarks.layers import attention, gelu, mlp, norm

MODEL = "openai/whisper-tiny"
_LAYERS, _TOKENS = 4, 112
_RATE, _SECONDS, _FRAME, _HOP = 16000, 30, 400, 160
_PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def load(folder: Path) -> dict[str, Any]:
    tensors = safetensors.flax.load_file(folder / "model.safetensors")

    def pair(name: str) -> tuple[jax.Array, jax.Array]:
        weight = tensors[f"model.{name}.weight"]
        return weight.T, tensors.get(f"model.{name}.bias", jnp.zeros(len(weight)))

    def layer(name: str, attentions: tuple[str, ...]) -> dict[str, Any]:
        parts: dict[str, Any] = {"up": pair(f"{name}.fc1"), "down": pair(f"{name}.fc2")}
        for kind in attentions:
            parts[kind] = {p[0]: pair(f"{name}.{kind}.{p}_proj") for p in ("q", "k", "v", "out")}
            parts[kind]["norm"] = pair(f"{name}.{kind}_layer_norm")
        return parts | {"mlp_norm": pair(f"{name}.final_layer_norm")}

    def half(name: str, *attentions: str) -> dict[str, Any]:
        return {
            "positions": tensors[f"model.{name}.embed_positions.weight"],
            "layers": [layer(f"{name}.layers.{i}", attentions) for i in range(_LAYERS)],
            "norm": pair(f"{name}.layer_norm"),
        }

    return {
        "convolutions": [pair("encoder.conv1"), pair("encoder.conv2")],
        "encoder": half("encoder", "self_attn"),
        "embedding": tensors["model.decoder.embed_tokens.weight"],
        "decoder": half("decoder", "self_attn", "encoder_attn"),
    }


def logits(
    params: dict[str, Any], spectrum: jax.Array, tokens: jax.Array, mask: jax.Array
) -> jax.Array:
    """The logits after each token, and zeros where `mask` marks padding."""
    sound = spectrum
    for stride, (kernel, bias) in zip((1, 2), params["convolutions"], strict=True):
        layout = ("NWC", "WIO", "NWC")
        sound = jax.lax.conv_general_dilated(sound, kernel, [stride], [(1, 1)], None, None, layout)
        sound = gelu(sound + bias)
    sound = _transform(params["encoder"], sound, None)
    hidden = _transform(params["decoder"], params["embedding"][tokens], sound)
    return jnp.where(mask[..., None], hidden @ params["embedding"].T, 0)


def _transform(params: dict[str, Any], x: jax.Array, sound: jax.Array | None) -> jax.Array:
    """The decoder if there is a `sound` to attend to, and else the encoder."""
    x += params["positions"][: x.shape[1]]
    for layer in params["layers"]:
        normed = norm(x, *layer["self_attn"]["norm"])
        x += attention(layer["self_attn"], normed, normed, is_causal=sound is not None)
        if sound is not None:
            x += attention(layer["encoder_attn"], norm(x, *layer["encoder_attn"]["norm"]), sound)
        x += mlp(layer, norm(x, *layer["mlp_norm"]))
    return norm(x, *params["norm"])


def inputs(recording: Path, tokenizer: Any) -> tuple[np.ndarray, ...]:
    """The arguments of `logits` for a 16-bit mono WAV file, whose words are in a .txt beside it."""
    words = recording.with_suffix(".txt").read_text().strip()
    tokens = tokenizer.encode(f"{_PROMPT} {words}", add_special_tokens=False).ids[:_TOKENS]
    padded, mask = np.pad(tokens, (0, _TOKENS - len(tokens))), np.arange(_TOKENS) < len(tokens)
    return _log_mel_spectrum(recording)[None], padded[None], mask[None]


def _log_mel_spectrum(recording: Path) -> np.ndarray:
    rate, samples = scipy.io.wavfile.read(recording)
    samples = scipy.signal.resample_poly(samples / 2**15, _RATE, rate)[: _RATE * _SECONDS]
    samples = np.pad(np.pad(samples, (0, _RATE * _SECONDS - len(samples))), _FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(samples, _FRAME)[:-1:_HOP]
    power = np.abs(np.fft.rfft(frames * scipy.signal.get_window("hann", _FRAME))) ** 2
    settings = Path(huggingface_hub.hf_hub_download(MODEL, "preprocessor_config.json"))
    filters = np.array(json.loads(settings.read_bytes())["mel_filters"])
    logarithms = np.log10(np.maximum(power @ filters.T, 1e-10))
    return (np.maximum(logarithms, logarithms.max() - 8) / 4 + 1).astype(np.float32)
