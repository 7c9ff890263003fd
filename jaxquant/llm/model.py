"""`load`, and the `Model` that it returns."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxquant import lora
from jaxquant.io.huggingface.peft import load_peft
from jaxquant.kernels.interface import Compute
from jaxquant.llm import adapters, chat_template, decoder, loss, source, text
from jaxquant.llm.chat import Chat
from jaxquant.llm.chat_template import ChatTemplate
from jaxquant.llm.completion import Completer, Completion, Options
from jaxquant.llm.decoder import Architecture
from jaxquant.llm.tensors import read_params
from jaxquant.transform.quantized import quantized
from jaxquant.transform.tracing import stands_for_array


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A language model. Make one with `llm.load`.

    Attributes:
      params: a flat dict with the checkpoint's names, shapes and dtypes. Float weights are
        read-only NumPy arrays that are mapped from their files, and quantized ones are `QArray`s.
      config: the contents of its `config.json`, as `io.save_pretrained` takes them.
      tokenizer: from the `tokenizers` library, with `encode(text).ids` and `decode(ids)`.
      chat_template: the model's own, or None if it has none.
      is_chat_model: whether it has a template, and stops where the template ends a reply. Some base
        models come with a template that they were never trained on.

    Example:
      >>> model = jq.llm.load("tiny-llama")
      >>> model.params["model.layers.0.mlp.up_proj.weight"].shape
      (96, 64)
    """

    params: dict[str, Any]
    config: dict[str, Any]
    architecture: Architecture
    path: Path
    end_tokens: frozenset[int]

    @functools.cached_property
    def tokenizer(self) -> Any:
        return text.load_tokenizer(self.path)

    @functools.cached_property
    def chat_template(self) -> ChatTemplate | None:
        return chat_template.load(self.path, self.config, self.tokenizer)

    @property
    def is_chat_model(self) -> bool:
        if (template := self.chat_template) is None:
            return False
        return template.end_of_turn in {None, *self.end_tokens, *template.named_end_tokens}

    @property
    def vocabulary(self) -> int:
        names = self.architecture.embedding, self.architecture.head
        return next(self.params[name].shape[0] for name in names if name in self.params)

    def logits(self, params: Mapping[str, Any], tokens: ArrayLike) -> jax.Array:
        """Returns the float32 scores of the token after each of `tokens[batch, length]`.

        Args:
          params: `model.params`, or what `compress`, `quantize_params` or `lora.attach` returned.
          tokens: integers. Pad short rows on the right, where no earlier token sees the padding.

        Example:
          >>> model = jq.llm.load("tiny-llama")
          >>> model.logits(model.params, jnp.array([[3, 1, 4]])).shape
          (1, 3, 32)
        """
        return self._bound(decoder.logits, params)(params, self._checked(params, tokens, 1))

    def loss(
        self, params: Mapping[str, Any], tokens: ArrayLike, mask: ArrayLike | None = None
    ) -> jax.Array:
        """Returns the mean negative log-likelihood of each token but the first, given those before.

        Its gradient takes little memory: it keeps only each layer's input, and never holds all the
        logits or all of attention's scores. Beyond 512 tokens, `jax.jvp` needs `logits` instead.

        Args:
          params: as in `logits`.
          tokens: as in `logits`.
          mask: shaped as `tokens`, and true for those that count. The rest are still read. If none
            counts, the loss is zero.

        Example:
          >>> model = jq.llm.load("tiny-llama")
          >>> model.loss(model.params, jnp.array([[3, 1, 4, 0]]), jnp.array([[1, 1, 1, 0]])).shape
          ()
        """
        tokens = self._checked(params, tokens, 2)
        counted = None if mask is None else _as_array(mask)
        if counted is not None and counted.shape != tokens.shape:
            raise ValueError(f"mask has shape {counted.shape}, but tokens has {tokens.shape}.")
        return self._bound(loss.mean, params)(params, tokens, counted)

    def generate(
        self,
        prompt: str,
        params: Mapping[str, Any] | None = None,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.7,
        top_p: float = 1.0,
        seed: int = 0,
        compute: Compute = None,
        cache: str | None = None,
    ) -> Completion:
        """Continues a text, with no chat template. Returns an iterator over the new text's pieces.

        Afterwards, its `finish_reason` is `"end"`, `"max_tokens"` or `"context"`.

        Args:
          prompt: the text so far. Control tokens that it spells out are read as such.
          params: as in `logits`; by default `model.params`.
          max_tokens: the most to add. By default it goes on until the model stops, or its context
            is full.
          temperature: 0 always takes the likeliest token, and 1 draws from the model's own odds.
          top_p: only the likeliest tokens whose probabilities together reach this are drawn.
          seed: the same seed gives the same text.
          compute: as in `matmul`, for quantized weights. `"int8"` is faster on a CPU.
          cache: an element for the KV cache, such as `"int8"`, or `"int8,int4"` for keys and
            values that differ. By default it holds floats.

        Example:
          >>> model = jq.llm.load("tiny-llama")
          >>> pieces = model.generate("hello", max_tokens=5)
          >>> len("".join(pieces)), pieces.finish_reason
          (5, 'max_tokens')
        """
        completer = self._completer(params, max_tokens, temperature, top_p, seed, compute, cache)
        return completer.continue_text(prompt, self.end_tokens)

    def chat(
        self,
        params: Mapping[str, Any] | None = None,
        *,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float = 0.7,
        top_p: float = 1.0,
        seed: int = 0,
        compute: Compute = None,
        cache: str | None = None,
    ) -> Chat:
        """Starts a conversation in the model's own chat template.

        The result's `reply(text)` returns an iterator like that of `generate`, and its `messages`
        lists the turns so far. The other arguments are those of `generate`, for each reply.

        Args:
          system: instructions that come before the first turn, in place of the template's own.

        Example:
          >>> chat = jq.llm.load("tiny-llama").chat(system="be brief.", max_tokens=5)
          >>> answer = "".join(chat.reply("hello"))
          >>> [message["role"] for message in chat.messages]
          ['system', 'user', 'assistant']
        """
        completer = self._completer(params, max_tokens, temperature, top_p, seed, compute, cache)
        if self.chat_template is None:
            raise ValueError(
                f"{self.path} has no chat template, so it is probably a base model. Use its "
                "instruct version, or continue a text with `generate` or `jaxquant run`."
            )
        return Chat(completer, self.chat_template, self.end_tokens, system)

    def __repr__(self) -> str:
        return f"Model({self.config.get('model_type', 'llama')}, from {self.path})"

    def _bound(self, fn: Callable[..., Any], params: Mapping[str, Any]) -> Callable[..., jax.Array]:
        bound = functools.partial(fn, self.architecture)
        return quantized(bound) if any(map(stands_for_array, params.values())) else bound

    def _completer(self, params: Mapping[str, Any] | None, *options: Any) -> Completer:
        params = self.params if params is None else params
        self._check_params(params)
        return Completer(
            self.architecture, params, self.tokenizer, self.vocabulary, Options(*options)
        )

    def _check_params(self, params: Mapping[str, Any]) -> None:
        if not isinstance(params, Mapping):
            raise TypeError(
                f"params must be a dict like model.params, not {type(params).__name__}."
            )
        if missing := self.params.keys() - params.keys():
            raise ValueError(
                f"params lacks {min(missing)!r}. It needs the names of model.params; "
                "`jaxquant.llm.rename` gives them to a tree with 'embedding' and 'layers'."
            )

    def _checked(self, params: Mapping[str, Any], given: ArrayLike, least_length: int) -> Any:
        """Checks both arguments, and returns the tokens as an array."""
        self._check_params(params)
        tokens = _as_array(given)
        if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or tokens.shape[1] < least_length:
            raise ValueError(
                f"tokens must be integers of shape [batch, length], with a length of "
                f"{least_length} or more, not {tokens.dtype}{list(tokens.shape)}."
            )
        # The loss does not read its last token.
        if (context := self.architecture.context) and tokens.shape[1] >= context + least_length:
            raise ValueError(
                f"The text has {tokens.shape[1]} tokens, and the model's context holds {context}. "
                "Shorten it, or split it."
            )
        if not isinstance(tokens, jax.core.Tracer):
            self._check_vocabulary(np.asarray(tokens))
        return tokens

    def _check_vocabulary(self, tokens: np.ndarray) -> None:
        size = self.vocabulary
        if (unknown := tokens[(tokens < 0) | (tokens >= size)]).size:
            raise ValueError(f"There is a token {unknown[0]}, but the model has 0 to {size - 1}.")


def load(model: str | os.PathLike[str], *, adapter: str | os.PathLike[str] | None = None) -> Model:
    """Opens a language model, float or quantized. docs/llm.md lists the architectures.

    Args:
      model: a folder in Hugging Face's layout, a GGUF file, or a name on the Hugging Face hub. For
        one GGUF file of a repository, write `"owner/name/file.gguf"`. A folder that holds only PEFT
        adapters opens the base that it names.
      adapter: a folder or a hub name of PEFT adapters, which are attached to the weights. Those
        from `jaxquant finetune` get the base that they were trained on, and refuse another model.

    Example:
      >>> model = jq.llm.load("tiny-llama")
      >>> tokens = jnp.array([model.tokenizer.encode("hello").ids])
      >>> qparams = jq.quantize_params(model.logits, model.params, tokens, format="int8")
      >>> model.logits(qparams, tokens).shape
      (1, 5, 32)
    """
    found = adapters.locate(
        source.locate(model), None if adapter is None else source.locate(adapter)
    )
    with contextlib.ExitStack() as files:
        base = from_checkpoint(source.open_checkpoint(found.base, files))
    if found.adapters is None:
        return base
    params = lora.attach(base.params, load_peft(found.adapters, like=base.params))
    return dataclasses.replace(base, params=params)


def from_checkpoint(checkpoint: source.Checkpoint) -> Model:
    architecture, params = read_params(checkpoint)
    end_tokens = frozenset(checkpoint.end_tokens())
    return Model(params, checkpoint.settings, architecture, checkpoint.path, end_tokens)


def without_vision_tower(model: Model) -> Model:
    used = (model.architecture.prefix, model.architecture.head)
    params = {name: w for name, w in model.params.items() if name.startswith(used)}
    return dataclasses.replace(model, params=params)


def _as_array(values: Any) -> Any:
    return values if isinstance(values, jax.Array) else np.asarray(values)
