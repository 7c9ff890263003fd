"""What transformers was seen to open, by `model_type`. `make test-transformers` checks each."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any


class Support(enum.IntEnum):
    """Each includes those before it."""

    FLOATS = 0
    ONE_PLAIN_FORMAT = 1  # It splits or joins some linear layers as it loads them.
    ONE_FORMAT = 2  # It renames some, or uses their weights directly. Any may stay in floats.
    MIXED_FORMATS = 3


def _table(names: dict[Support, str]) -> dict[str, Support]:
    return {name: support for support, text in names.items() for name in text.split()}


ARCHITECTURES = _table(
    {
        Support.FLOATS: """
            dinov2 dinov2_with_registers gpt2 llama4
        """,
        Support.ONE_PLAIN_FORMAT: """
            deepseek_v4
        """,
        Support.ONE_FORMAT: """
            aria audioflamingo3 axk2 aya_vision beit cosmos3_edge cosmos3_omni ctrl deepseek_vl ergo
            exaone falcon falcon_mamba gemma3 gpt_neox llava mamba t5 vit
        """,
        Support.MIXED_FORMATS: """
            afmoe albert apertus apertus1p5_text arcee aria_text axk1 bamba bart beam bert
            bert-generation big_bird bigbird_pegasus biogpt bitnet blenderbot blenderbot-small bloom
            camembert clip codegen cohere cohere2 cohere2_moe convbert convnext cpmant cwm
            data2vec-text data2vec-vision dbrx deberta deberta-v2 deepseek_v2 deepseek_v3
            deepseek_v32 diffllama distilbert doge dots1 electra encoder-decoder ernie ernie4_5
            ernie4_5_moe esm esmc eurobert exaone4 exaone4_5 exaone_moe falcon_h1 flaubert flex_olmo
            flint fnet gpt_oss llama mixtral qwen2_5_vl qwen3_moe whisper
        """,
    }
)
# These were tested only inside those, each with the best result that it had there.
PARTS = _table(
    {
        Support.ONE_FORMAT: """
            audioflamingo3_encoder cosmos3_edge_text cosmos3_edge_vision gemma3_text idefics3_vision
            qwen2 qwen3_vl_text qwen3_vl_vision siglip_vision_model
        """,
        Support.MIXED_FORMATS: """
            clip_text_model clip_vision_model exaone4_5_vision qwen2_5_vl_text qwen2_5_vl_vision
        """,
    }
)


def support(config: Mapping[str, Any]) -> Support | None:
    """The least of the model and its parts, such as a vision tower. None if one is untested."""
    whole = ARCHITECTURES.get(str(config.get("model_type")))
    if whole is None:
        return None
    parts = [ARCHITECTURES.get(kind, PARTS.get(kind)) for kind in part_types(config)]
    least = min([whole, *(part for part in parts if part is not None)])
    return None if None in parts and least > Support.FLOATS else least


def part_types(config: Mapping[str, Any]) -> Iterator[str]:
    for part in config.values():
        if isinstance(part, Mapping):
            if part.get("model_type"):
                yield str(part["model_type"])
            yield from part_types(part)
