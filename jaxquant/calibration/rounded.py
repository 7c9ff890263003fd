"""The matrices that have been rounded. They wait in a store, and become leaves one at a time."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxquant.calibration.matrices import Matrices, WeightLeaf
from jaxquant.calibration.store import Store, Stored
from jaxquant.formats.dequantize import decode_rows
from jaxquant.formats.format import Format
from jaxquant.formats.mesh import known_sharding
from jaxquant.formats.qarray import Layout, QArray, RotatedQArray
from jaxquant.formats.rotation import with_uneven_depth
from jaxquant.formats.sharding import keep_sharding
from jaxquant.rounding.scales import check_scales_fit

_FIELDS = ("codes", "scales", "offsets", "block_scales", "centre", "input_scales")

Leaves = dict[str, Stored]  # Of the `QArray` of one matrix, by their fields.


class Rounded:
    def __init__(
        self,
        plan: Mapping[str, Format | None],
        matrices: Matrices,
        store: Store,
        allows_underflow: bool,
    ) -> None:
        self._plan, self.matrices, self.store = plan, matrices, store
        self._allows_underflow = allows_underflow
        self.formats = {
            matrix: fmt
            for leaf in matrices.leaves
            if (fmt := plan.get(leaf.path))
            for matrix in matrices.ids_of(leaf)
        }
        self.done: dict[int, Leaves] = {}

    def add(self, matrix: int, rows: jax.Array, q: QArray) -> None:
        check_scales_fit(repr(self.matrices.leaf_of(matrix).path), rows, q, self._allows_underflow)
        fields = {name: a for name in _FIELDS if (a := getattr(q, name, None)) is not None}
        self.done[matrix] = self.store.put_tree(fields)

    def rows(self, matrix: int) -> jax.Array:
        """The float32 `[channels, depth]` that the quantized model has."""
        if matrix not in self.formats:
            return self.matrices.float_rows(matrix)
        leaf = self.matrices.leaf_of(matrix)
        layout = Layout.of((leaf.channels, leaf.depth), [1], batch_dims=0)
        fields = self.store.get_tree(self.done[matrix])
        return _decode(_qarray(fields, self.formats[matrix], np.dtype(np.float32), layout))

    def leaf(self, leaf: WeightLeaf) -> Any:
        """Its `QArray`, placed as the float weight is, or that weight if the plan has no format."""
        ids, devices = self.matrices.ids_of(leaf), self.matrices.devices
        if ids.start not in self.formats:
            # If the plan chose float, it counted the bytes as JAX holds them.
            is_wider = leaf.path in self._plan and leaf.values.dtype != leaf.dtype
            return jax.device_put(leaf.values) if is_wider else leaf.values

        def joined(name: str) -> Any:
            parts = [devices.on_host(self.store.get(self.done[matrix][name])) for matrix in ids]
            shape = parts[0].shape
            if len(shape) == 2:  # It has a row for each channel, or one for all.
                channels = leaf.channel_shape if shape[0] > 1 else (1,) * len(leaf.channel_shape)
                shape = (*channels, shape[1])
            return np.stack(parts).reshape(*leaf.stack, *shape)

        layout = Layout.of(leaf.values.shape, *leaf.use)
        fields = {name: joined(name) for name in self.done[ids.start]}
        q = _qarray(fields, self.formats[ids.start], leaf.dtype, layout)
        if known_sharding(leaf.values):
            return keep_sharding(repr(leaf.path), q, leaf.values, stacklevel=4)
        is_committed = getattr(leaf.values, "committed", False)
        return jax.device_put(q, min(leaf.values.devices()) if is_committed else None)


def _qarray(fields: Mapping[str, Any], fmt: Format, dtype: np.dtype, layout: Layout) -> QArray:
    given: Any = dict.fromkeys(("offsets", "block_scales", "centre")) | dict(fields)
    given |= {"format": fmt, "dtype": dtype, "layout": layout}
    return with_uneven_depth(RotatedQArray(**given)) if fmt.rotate else QArray(**given)


_decode = jax.jit(decode_rows)
