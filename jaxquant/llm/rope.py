"""From a model's RoPE settings to its frequencies, for each way of stretching the context."""

import math
from collections.abc import Callable

import numpy as np

from jaxquant.io.settings import Settings, count, flag, positive
from jaxquant.llm.decoder import Rope

LAYER_TYPES = ("full_attention", "sliding_attention")
_CONTEXT, _ORIGINAL_CONTEXT = "max_position_embeddings", "original_max_position_embeddings"


def rope_of(settings: Settings, layer_type: str, head_dim: int) -> Rope:
    own = rope_settings(settings, layer_type)
    share = positive(own, "partial_rotary_factor", 1)
    if share > 1 or (share < 1 and settings["model_type"] != "phi3"):
        raise ValueError(f"partial_rotary_factor is {share}, and jaxquant.llm takes only 1 here.")
    if (kind := own["rope_type"]) not in _TYPES:
        raise ValueError(f"rope_type is {kind!r}, and jaxquant.llm takes {list(_TYPES)}.")
    rotated = int(head_dim * share)
    return _TYPES[kind](own, positive(own, "rope_theta") ** -(np.arange(0, rotated, 2) / rotated))


def context_of(settings: Settings) -> int | None:
    """The most tokens that the model takes. Users often add YaRN and leave the old limit."""
    if not settings.get(_CONTEXT):
        return None
    own = rope_settings(settings, "full_attention")
    stretched = stretch_of(own) * count(own, _ORIGINAL_CONTEXT) if own["rope_type"] == "yarn" else 0
    return max(count(settings, _CONTEXT), round(stretched))


def rope_settings(settings: Settings, layer_type: str) -> Settings:
    """Old and new names for these settings win over one another as they do in transformers."""
    old, new = settings.get("rope_scaling") or {}, settings.get("rope_parameters") or {}
    outer = ("rope_theta", "partial_rotary_factor", _CONTEXT)
    own = {name: settings[name] for name in outer if name in settings}
    if settings["model_type"] == "gemma3_text":
        if layer_type == "sliding_attention":
            own["rope_theta"], old = settings["rope_local_base_freq"], {}
        own |= (new.get(layer_type) or {}) | old
    elif (old or new).keys() & LAYER_TYPES:
        raise ValueError("RoPE is set by layer type, which jaxquant.llm takes only for Gemma 3.")
    else:
        own |= old or new
    if _ORIGINAL_CONTEXT in settings:
        own[_ORIGINAL_CONTEXT] = settings[_ORIGINAL_CONTEXT]
    elif _CONTEXT in settings:
        own.setdefault(_ORIGINAL_CONTEXT, settings[_CONTEXT])
    kind = own.get("rope_type", own.get("type", "default"))
    is_old_name = settings["model_type"] == "phi3" and kind in ("su", "yarn")
    return own | {"rope_type": "longrope" if is_old_name else kind}


def stretch_of(own: Settings) -> float:
    """How many times as long as the original context the model's is."""
    if own.get("factor") is not None:
        return positive(own, "factor")
    return count(own, _CONTEXT) / count(own, _ORIGINAL_CONTEXT)


def _default(own: Settings, frequencies: np.ndarray) -> Rope:
    return Rope(tuple(frequencies.tolist()))


def _linear(own: Settings, frequencies: np.ndarray) -> Rope:
    return Rope(tuple((frequencies / positive(own, "factor")).tolist()))


def _llama3(own: Settings, frequencies: np.ndarray) -> Rope:
    """Slows the frequencies that turn only a few times within the original context."""
    low, high = positive(own, "low_freq_factor"), positive(own, "high_freq_factor")
    turns = positive(own, _ORIGINAL_CONTEXT) * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return Rope(tuple((frequencies * (kept + (1 - kept) / positive(own, "factor"))).tolist()))


def _yarn(own: Settings, frequencies: np.ndarray) -> Rope:
    """YaRN (Peng et al., arXiv 2309.00071) slows those too, and sharpens the attention."""
    pairs, stretch = len(frequencies), stretch_of(own)

    def pair_that_makes(turns: float) -> float:
        radians = positive(own, _ORIGINAL_CONTEXT) / (2 * math.pi * turns)
        return pairs * math.log(radians, positive(own, "rope_theta"))

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, stretch))

    first = pair_that_makes(positive(own, "beta_fast", 32))
    last = pair_that_makes(positive(own, "beta_slow", 1))
    if flag(own, "truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / ((last - first) or 0.001), 0, 1)
    usual_gain = gain(1)
    if own.get("mscale") and own.get("mscale_all_dim"):
        usual_gain = gain(positive(own, "mscale")) / gain(positive(own, "mscale_all_dim"))
    return Rope(
        tuple((frequencies * (1 - slowed + slowed / stretch)).tolist()),
        positive(own, "attention_factor", usual_gain),
    )


def _longrope(own: Settings, frequencies: np.ndarray) -> Rope:
    """LongRoPE (Ding et al., arXiv 2402.13753) has a factor for each frequency."""

    def slowed_by(name: str) -> tuple[float, ...]:
        factors = np.array(own[name], float)
        if factors.shape != frequencies.shape or not (factors > 0).all():
            raise ValueError(f"{name} must be a list of {len(frequencies)} positive numbers.")
        return tuple((frequencies / factors).tolist())

    short, long = slowed_by("short_factor"), slowed_by("long_factor")
    if own.get("attention_factor"):
        gain = positive(own, "attention_factor")
    else:
        gain = math.sqrt(1 + math.log(max(1, stretch_of(own)), count(own, _ORIGINAL_CONTEXT)))
    if short == long:
        return Rope(short, gain)
    return Rope(short, gain, count(own, _ORIGINAL_CONTEXT), long)


_TYPES: dict[str, Callable[[Settings, np.ndarray], Rope]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
