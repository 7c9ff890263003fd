"""The compiled steps of fine-tuning. Each device takes some of a batch's rows."""

import ctypes
import functools
import platform
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxquant import lora, optim
from jaxquant.kernels.device import current_device
from jaxquant.llm import loss
from jaxquant.llm.decoder import Architecture, Params
from jaxquant.llm.finetuning.batches import Batch
from jaxquant.native import library
from jaxquant.transform.autocast.function import autocast
from jaxquant.transform.quantized import quantized

_AXIS = "rows"
_WARMUP_SHARE = 0.05
_ALPHA_OVER_RANK = 2
_FIRST_GPU_WITH_BFLOAT16 = 80


class State(NamedTuple):
    steps_done: jax.Array
    adapters: dict[str, Any]
    optimizer: Any


def fastest_safe_dtype() -> str:
    """Never float16, since the activations of some models overflow it."""
    device = current_device()
    if device.platform == "cpu":
        return "bfloat16" if library.bfloat16_unit() else "float32"
    is_old = device.platform == "cuda" and device.generation < _FIRST_GPU_WITH_BFLOAT16
    return "float32" if is_old else "bfloat16"


class Trainer:
    def __init__(
        self, architecture: Architecture, *, rank: int, learning_rate: float, steps: int, dtype: str
    ) -> None:
        self._architecture, self._rank = architecture, rank
        losses = functools.partial(loss.of_each_token, architecture, may_round=dtype == "bfloat16")
        self._losses = autocast(quantized(losses), dtype)
        warmup = int(_WARMUP_SHARE * steps)

        def rate(done: jax.Array) -> jax.Array:
            rising, falling = (done + 1) / (warmup + 1), (steps - done) / (steps - warmup)
            return learning_rate * jnp.minimum(rising, falling)

        self._optimizer = optim.adamw(rate, weight_decay=0, clip_norm=1.0)
        devices = jax.local_devices()
        self._mesh = jax.make_mesh((len(devices),), (_AXIS,), (AxisType.Auto,), devices=devices)
        self.step = jax.jit(self._step, donate_argnums=0)
        self._sum = jax.jit(self._sum_of_losses)

    def on_devices(self, tree: Any, *spec: str) -> Any:
        """Each device gets all of it, unless `spec` names an axis."""
        if self._mesh.size == 1:  # A mesh would keep attention from being fused.
            return jax.device_put(tree)
        return jax.device_put(tree, NamedSharding(self._mesh, P(*spec)))

    def sharded(self, batch: Batch) -> Batch:
        return self.on_devices(batch, _AXIS)

    def start(self, frozen: Params) -> State:
        """Every matrix of the layers gets an adapter, except those of experts and their routers."""

        def is_adapted(name: str, _: Any) -> bool:
            is_in_layer = name.startswith(f"{self._architecture.prefix}layers.")
            return is_in_layer and ".experts." not in name and not name.endswith("mlp.gate.weight")

        alpha = _ALPHA_OVER_RANK * self._rank
        adapters = lora.init(
            jax.random.key(0), frozen, rank=self._rank, alpha=alpha, where=is_adapted
        )
        return State(jnp.int32(0), adapters, self._optimizer.init(adapters))

    def compiled_step(self, state: State, frozen: Params, batch: Batch) -> jax.stages.Compiled:
        step = self.step.lower(state, frozen, batch).compile()
        if platform.libc_ver()[0] == "glibc":  # It would keep what the compiler has freed.
            ctypes.CDLL(None).malloc_trim(0)
        return step

    def mean_loss(self, adapters: Any, frozen: Params, batches: Iterable[Batch]) -> float:
        sums = [(self._sum(adapters, frozen, self.sharded(b)), b.is_learned.sum()) for b in batches]
        total, count = np.sum(jax.device_get(sums), axis=0, dtype=np.float64)
        return total / count

    def _step(self, state: State, frozen: Params, batch: Batch) -> tuple[State, jax.Array]:
        def mean_loss(adapters: Any) -> jax.Array:
            return self._sum_of_losses(adapters, frozen, batch) / batch.is_learned.sum()

        value, grads = jax.value_and_grad(mean_loss)(state.adapters)
        updates, optimizer = self._optimizer.update(grads, state.optimizer, state.adapters)
        adapters = optax.apply_updates(state.adapters, updates)
        return State(state.steps_done + 1, adapters, optimizer), value

    def _sum_of_losses(self, adapters: Any, frozen: Params, batch: Batch) -> jax.Array:
        def of_rows(adapters: Any, frozen: Params, batch: Batch) -> jax.Array:
            losses = self._losses(lora.attach(frozen, adapters), batch.tokens, batch.texts)
            return jnp.where(batch.is_learned[:, 1:], losses, 0).sum()

        if self._mesh.size == 1:
            return of_rows(adapters, frozen, batch)
        # On several TPUs, the kernels run only inside `shard_map`.
        return jax.shard_map(
            lambda *args: lax.psum(of_rows(*args), _AXIS),
            mesh=self._mesh,
            in_specs=(P(), P(), P(_AXIS)),
            out_specs=P(),
        )(adapters, frozen, batch)
