"""What the benchmarks of language models share."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant.llm.generation import Generator, Sampler

MODEL = "HuggingFaceTB/SmolLM2-135M"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPT = np.arange(100, 108)[None]


def load_float32() -> jq.llm.Model:
    """The baseline. Its weights are cast and placed here, so that no timed call does either."""
    model = jq.llm.load(MODEL)
    params = {name: jnp.asarray(w, jnp.float32) for name, w in model.params.items()}
    return dataclasses.replace(model, params=params)


def nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def decoding(generator: Generator, prompt: np.ndarray, count: int) -> Callable[[], object]:
    """What decodes `count` tokens. Only its first call reads the prompt, which stays cached."""
    return lambda: list(itertools.islice(generator.tokens(prompt, Sampler()), count))
