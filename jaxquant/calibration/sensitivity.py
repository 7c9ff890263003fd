"""Estimates how far an error in a matrix moves the model's output, from one gradient a batch.

Let a matrix turn the row `x_r` into `y_r`, and let `g_r` be the gradient at `y_r` of the output
along a random direction from `distances`. Taking rows as independent, an error `E` in the matrix
makes, to second order and up to a constant, the distance

    sum_r (g_r @ E @ x_r)**2

So independent errors of variance 1 make `sum_r |g_r|**2 * |x_r|**2`, by which bits are allocated.
For rounding, the Hessian of that sum is approximated by a Kronecker product of two Gram matrices,
of the `x_r` and of the `g_r`, as in YAQA (Tseng et al., arXiv 2505.22988). The error of a row that
is looked up is multiplied by its gradient, which then acts as an input.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.calibration import costs, grams
from jaxquant.calibration.costs import Costs, InputRounding
from jaxquant.calibration.grams import Block, Gram, row_weights, squared_norms
from jaxquant.calibration.matrices import Matrices
from jaxquant.calibration.steps import MatrixUse
from jaxquant.calibration.store import Store, Stored
from jaxquant.formats.format import Format
from jaxquant.formats.packing import ceil_div, round_up
from jaxquant.formats.rotation import BLOCK
from jaxquant.rounding.gptq import CHANNEL_TURNS, Factor, ordered_cholesky

# Costs need only a rough measure of what GPTQ gains, which blocks of this many inputs give.
_LONGEST_COST_BLOCK = 640
_LONGEST_RUN = 640  # Of channels that make up for one another's errors.


class Observation(NamedTuple):
    """One use of a matrix in one batch."""

    use: MatrixUse
    gradient: Stored | None  # At the result.
    x: Stored | None  # None for a lookup.
    # `|g|**2` of each row, summed over all the products that share `x`.
    shared_effects: Stored | None


class Sensitivity(NamedTuple):
    costs: Costs | None
    outputs: Factor | None  # Stored.
    # The float model's, unless rounding will collect the inputs itself.
    input_moments: Stored | None


class Estimator(NamedTuple):
    matrices: Matrices
    store: Store
    menus: Mapping[int, tuple[Format, ...]]  # By matrix. It is empty if no costs are wanted.
    uses_gptq: bool
    input_rounding: InputRounding

    def of_group(
        self, observed: Mapping[int, Sequence[Observation]], keeps_moments: bool
    ) -> dict[int, Sensitivity]:
        """For matrices that have the same inputs, so that one Gram matrix serves them all."""
        first, own = next(iter(observed.items()))
        depth = self.matrices.leaf_of(first).depth
        moments = None
        if keeps_moments or self.menus:
            runs = ceil_div(depth, _LONGEST_COST_BLOCK)
            block = depth if runs == 1 else round_up(ceil_div(depth, runs), BLOCK)
            whole: Block = "all" if self.uses_gptq else 1
            moments = self._input_moments(own, whole if keeps_moments else block)
        energies = None
        if self.menus and moments is not None:
            energies = costs.input_energies(moments, self.matrices.columns(list(observed)))
        elif self.menus:
            energies = costs.even_energies(depth)
        if energies is not None and self.input_rounding != InputRounding.INT8_COMPUTE:
            energies = energies._replace(noise=self._input_noise(list(observed), own))
        kept = None
        if keeps_moments and moments is not None:
            kept = self.store.put_tree(moments[0] if self.uses_gptq else moments.ravel())
        del moments
        return {
            matrix: self._of_matrix(matrix, observed[matrix], energies, kept) for matrix in observed
        }

    def _of_matrix(
        self,
        matrix: int,
        observed: Sequence[Observation],
        energies: costs.InputEnergies | None,
        moments: Stored | None,
    ) -> Sensitivity:
        leaf, devices = self.matrices.leaf_of(matrix), self.matrices.devices
        # A row that is looked up cannot make up for another, nor one that is used alone.
        feeds_back = self.uses_gptq and all(o.x and o.use.channels is None for o in observed)
        runs = ceil_div(leaf.channels, min(leaf.depth, _LONGEST_RUN))
        gram = Gram(round_up(ceil_div(leaf.channels, runs), CHANNEL_TURNS))
        through_products, through_lookups = np.zeros((2, leaf.channels))
        for seen in observed:
            if seen.gradient is None:
                continue
            g, channels = seen.use.own(self.store.get(seen.gradient)), seen.use.channels
            places = slice(None) if channels is None else channels.ravel()
            effects = squared_norms(g, devices)
            if seen.x is None:
                np.add.at(through_lookups, places, effects.sum(0))
                continue
            energy = squared_norms(seen.use.own(self.store.get(seen.x)), devices)
            effects = np.where(energy > 0, effects, 0)
            if energies is not None:
                by_channel = _channel_effects(g, np.where(effects > 0, energy, 0))
                np.add.at(through_products, places, devices.on_host(by_channel).ravel())
            if feeds_back:
                gram.add(g, row_weights(effects), 1 / np.where(effects > 0, effects, np.inf))

        outputs, share = None, np.ones(leaf.channels)
        if gram.sample_size:
            outputs, left = _output_factor(
                grams.gradient_moments(gram.pop_sums(), gram.sample_size)
            )
            share = devices.on_host(left)[: leaf.channels]
        found = None
        if self.menus and energies is not None:
            of_channels = through_products * share + through_lookups, through_products
            rows = self.matrices.rows(matrix)
            found = costs.costs_of(rows, self.menus[matrix], energies, of_channels, devices)
        return Sensitivity(found, self.store.put_tree(outputs), moments)

    def _input_noise(
        self, matrices: Sequence[int], observed: Sequence[Observation]
    ) -> dict[int, jax.Array]:
        depth, devices = self.matrices.leaf_of(matrices[0]).depth, self.matrices.devices
        lengths = {costs.block_length(fmt, depth) for m in matrices for fmt in self.menus[m]}
        products = [(o.use, o.x, o.shared_effects) for o in observed if o.x and o.shared_effects]
        if self.input_rounding == InputRounding.NONE or not products:
            return dict.fromkeys(lengths, jnp.zeros(depth, jnp.float32))
        batches = (
            (use.own(self.store.get(x)), devices.on_host(use.own(self.store.get(effects))))
            for use, x, effects in products
        )
        return costs.measured_noise(batches, tuple(sorted(lengths)))

    def _input_moments(self, observed: Sequence[Observation], block: Block) -> jax.Array | None:
        """Those of products and of lookups, mixed in proportion to the distance that each makes."""
        products, lookups, devices = Gram(block), Gram(block), self.matrices.devices
        distances = {products: 0.0, lookups: 0.0}
        for seen in observed:
            if seen.x is not None and seen.shared_effects is not None:
                x = seen.use.own(self.store.get(seen.x))
                effects = devices.on_host(seen.use.own(self.store.get(seen.shared_effects)))
                distances[products] += (effects * squared_norms(x, devices).astype(float)).sum()
                products.add(x, row_weights(effects))
            elif seen.gradient is not None:
                g = seen.use.own(self.store.get(seen.gradient))
                effects = squared_norms(g, devices)
                distances[lookups] += effects.sum(dtype=float)
                lookups.add(g, (effects > 0).astype(np.float32))
        used = [gram for gram, distance in distances.items() if distance]
        if not used:
            return None
        sums = [gram.pop_sums() for gram in used]
        shares = np.float32([distances[gram] / sum(distances.values()) for gram in used])
        mixed = sums[0] if len(sums) == 1 else _mixed(sums, shares)
        return grams.input_moments(mixed, sum(gram.sample_size for gram in used))[0]


@jax.jit
def _mixed(sums: list[jax.Array], shares: jax.Array) -> jax.Array:
    parts = (a / jnp.trace(a, 0, 1, 2).sum() * share for a, share in zip(sums, shares, strict=True))
    return functools.reduce(jnp.add, parts)


@jax.jit
def _channel_effects(g: jax.Array, energy: jax.Array) -> jax.Array:
    """`sum_r g_r**2 * |x_r|**2`, as `[paired, outer]`."""
    terms = jnp.square(g.astype(jnp.float32)) * energy[..., None]
    return jnp.where(energy[..., None] > 0, terms, 0).sum((0, 2))


@jax.jit
def _output_factor(moments: jax.Array) -> tuple[Factor, jax.Array]:
    """Also the share of each channel's effect that later channels cannot make up for."""
    factor = jax.vmap(ordered_cholesky)(moments)
    left = costs.unexplained(factor) / jnp.diagonal(moments, 0, 1, 2)
    # Any triangular matrix with a positive diagonal is a factor, so rounding it is safe.
    return factor._replace(upper=factor.upper.astype(jnp.bfloat16)), left.ravel()
