"""Sums of weighted Gram matrices, and the second moments that are estimated from them."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.calibration.devices import Devices
from jaxquant.formats.packing import ceil_div, split_groups
from jaxquant.rounding.gptq import dot

# Tuned on language models. Damping is relative to each input's own mean square,
# since in such a model a few are thousands of times the rest.
_LEAST_DAMPING, _DAMPING = 0.1, 1.5
_LEAST_ENERGY = 1e-3  # Times the mean square of all inputs, for those that were always zero.
# The same for gradients. A channel that seldom mattered in calibration, such as a rare word's, may
# matter later, so it must not absorb all others' errors.
_LEAST_EFFECT = 0.03
_LEAST_PANEL, _MOST_PANELS = 192, 8

Block = int | Literal["all"]


def row_weights(effects: np.ndarray) -> np.ndarray:
    """How much each row counts in a Gram matrix: `|g| + mean(|g|)`, where `effects` is `|g|**2`.

    With `|g|**2` itself, a few rows would dominate the sum. A row with no gradient counts 0.
    """
    roots, matters = np.sqrt(effects), effects > 0
    return np.where(matters, roots + roots.sum() / max(1, int(matters.sum())), 0).astype(np.float32)


def counted_rows(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Float32 `[rows, width]`. A row of weight zero is zero, whatever it held."""
    rows = x.reshape(weights.size, -1).astype(jnp.float32)
    return jnp.where((weights.reshape(-1, 1) > 0) & jnp.isfinite(rows), rows, 0)


class Gram:
    """`sum_r weights[r] * outer(x[r], x[r])`: all of it, or its diagonal blocks of some length."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._sums: Any = None
        self._sum_of_weights = self._sum_of_squares = 0.0

    def add(self, x: jax.Array, weights: np.ndarray, factors: np.ndarray | None = None) -> None:
        """`factors` multiply the weights, but do not change how much of a sample a row is."""
        self._sum_of_weights += weights.sum(dtype=float)
        self._sum_of_squares += np.square(weights, dtype=float).sum()
        whole = weights if factors is None else weights * factors
        self._sums = jax.block_until_ready(_add(self._sums, x, whole, self._block))

    @property
    def sample_size(self) -> float:
        """The effective number of rows: `sum(weights)**2 / sum(weights**2)`."""
        return self._sum_of_weights and self._sum_of_weights**2 / self._sum_of_squares

    def pop_sums(self) -> jax.Array:
        """`[blocks, length, length]`."""
        sums, self._sums = self._sums, None
        return _from_panels(sums) if self._block == "all" else sums


@functools.partial(jax.jit, static_argnums=3)
def _add(sums: Any, x: jax.Array, weights: jax.Array, block: Block) -> Any:
    rows = counted_rows(x, weights) * jnp.sqrt(weights).reshape(-1, 1)
    width = rows.shape[1]
    if isinstance(block, str):
        # It is symmetric, so each panel of its rows starts at the diagonal.
        length = ceil_div(width, min(_MOST_PANELS, max(1, width // _LEAST_PANEL)))
        new: Any = [dot(rows[:, i : i + length].T, rows[:, i:]) for i in range(0, width, length)]
    elif block == 1:
        new = jnp.square(rows).sum(0).reshape(-1, 1, 1)
    else:
        blocks = split_groups(rows, block).swapaxes(0, 1)
        new = dot(blocks.mT, blocks)
    return new if sums is None else jax.tree.map(jnp.add, sums, new)


@jax.jit
def _from_panels(panels: list[jax.Array]) -> jax.Array:
    width = panels[0].shape[1]
    upper = jnp.concatenate([jnp.pad(a, ((0, 0), (width - a.shape[1], 0))) for a in panels])
    return jnp.where(jnp.tri(width, dtype=bool), upper.T, upper)[None]


def input_moments(sums: jax.Array, sample_size: float) -> tuple[jax.Array, jax.Array]:
    """The blocks, scaled to a mean diagonal of about 1 and made positive definite.

    With few rows most correlations are noise. So they are damped by a factor of at least
    `1 + max(0.1, 1.5 * length / sample_size)`. The second result is that factor times the scale.
    """
    return _regularized(sums, np.float32(max(1, sample_size)), np.float32(_LEAST_ENERGY))


def gradient_moments(sums: jax.Array, sample_size: float) -> jax.Array:
    """As `input_moments`."""
    return _regularized(sums, np.float32(max(1, sample_size)), np.float32(_LEAST_EFFECT))[0]


@jax.jit
def _regularized(sums: jax.Array, count: jax.Array, least: jax.Array) -> Any:
    length, energy = sums.shape[-1], jnp.diagonal(sums, 0, 1, 2)
    mean = (energy / energy.size).sum()
    is_usable = (mean > 0) & jnp.isfinite(mean)
    unit = jnp.where(is_usable, mean, 1)
    energy, sums = (jnp.where(is_usable, a / unit, 0) for a in (energy, sums))
    is_diagonal = jnp.eye(length, dtype=bool)[None]
    damping = 1 + jnp.maximum(_LEAST_DAMPING, _DAMPING * length / count)
    # Correlations that chance explains are dropped, as by Ledoit and Wolf's shrinkage.
    roots = lax.rsqrt(jnp.where(energy > 0, energy, jnp.inf))
    found = jnp.where(is_diagonal, 0, jnp.square(sums * roots[:, None] * roots[..., None])).sum()
    live = (energy > 0).sum(1, dtype=jnp.float32)
    by_chance = (live * (live - 1)).sum() / count
    kept = jnp.clip(1 - by_chance / jnp.where(found > 0, found, 1), 0, 1 / damping)
    diagonal = energy + least + 1 / count
    return jnp.where(is_diagonal, diagonal[..., None], sums * kept), unit * damping


def squared_norms(a: jax.Array, devices: Devices) -> np.ndarray:
    """Along the last axis. One that is not finite counts 0: its row did not reach the output."""
    return devices.on_host(_squared_norms(a))


@jax.jit
def _squared_norms(a: jax.Array) -> jax.Array:
    norms = jnp.square(a.astype(jnp.float32)).sum(-1)
    return jnp.where(jnp.isfinite(norms), norms, 0)
