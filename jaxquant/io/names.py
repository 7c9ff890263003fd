"""What the name of a layer says about its class, which a checkpoint does not record."""

import re

_EMBEDDING = re.compile(r"embed|embd|^(wte|wpe|shared|relative_attention_bias)$")


def is_embedding(layer: str) -> bool:
    return bool(_EMBEDDING.search(layer.rpartition(".")[2]))


def is_router(layer: str) -> bool:
    """Whether it chooses among experts."""
    return layer.rpartition(".")[2] in ("gate", "router", "shared_expert_gate")
