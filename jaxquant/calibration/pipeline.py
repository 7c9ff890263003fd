"""One calibration from start to end. `compress` and `quantize_params` differ only in the plan."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxquant.calibration import costs, workdir
from jaxquant.calibration.batches import Arguments
from jaxquant.calibration.devices import Devices
from jaxquant.calibration.distances import Distance
from jaxquant.calibration.matrices import Matrices, WeightLeaf
from jaxquant.calibration.measure import Measurements, measure
from jaxquant.calibration.plan import Plan, expected_distances
from jaxquant.calibration.rounded import Rounded
from jaxquant.calibration.runs import runs_of
from jaxquant.calibration.sensitivity import Estimator
from jaxquant.calibration.sequential import round_in_order
from jaxquant.calibration.store import Store
from jaxquant.calibration.weights import FloatModel
from jaxquant.formats.format import Format
from jaxquant.formats.trees import PyTree
from jaxquant.transform.tracing import Traced

Menus = Mapping[WeightLeaf, tuple[Format, ...]]


class Calibration(contextlib.ExitStack):
    """Use it in a `with`, and call `measure` and then `round`. Its results last until that ends."""

    def __init__(
        self,
        model: FloatModel,
        traced: Traced,
        leaves: Sequence[WeightLeaf],
        batches: Sequence[Arguments],
        folder: Path | None = None,
        uses_gptq: bool = True,
    ) -> None:
        """`leaves` has even the weights that stay in float, so that those too are read in turn."""
        super().__init__()
        self.model, self._workdir, self._uses_gptq = model, folder, uses_gptq
        self._devices = Devices.of(jax.tree.leaves((traced.arrays, list(batches))), traced.jaxpr)
        self._matrices = Matrices(leaves, self._devices)
        self._leaf_at = {place: leaf for leaf in leaves for place in leaf.places}
        self._runs = runs_of(model.fn, model.params, batches, self._matrices)

    def measure(
        self,
        wanted: Sequence[WeightLeaf],
        distance: Distance | None = None,
        menus: Menus | None = None,
        input_rounding: costs.InputRounding = costs.InputRounding.INT8_COMPUTE,
    ) -> None:
        """With `menus`, it also finds the cost of each format there."""
        if self._workdir is None:
            self.folder = self.enter_context(workdir.temporary())
        else:
            description = self._description(wanted, distance, menus), input_rounding
            name = workdir.fingerprint(description, self._devices)
            self.folder = self.enter_context(workdir.lasting(self._workdir, name, self._devices))
        self._measures = self._store("measured")
        ids = {matrix: leaf for leaf in wanted for matrix in self._matrices.ids_of(leaf)}
        self._menus = {matrix: menus[leaf] for matrix, leaf in ids.items()} if menus else {}
        estimator = Estimator(
            self._matrices, self._measures, self._menus, self._uses_gptq, input_rounding
        )
        with self._devices.active():
            self._measured: Measurements = measure(self._runs, ids, distance, estimator)

    def distances(self) -> dict[WeightLeaf, np.ndarray]:
        """For each weight, the distance that each format of its menu is expected to make."""
        with self._devices.active():
            found = {matrix: self._costs(matrix, menu) for matrix, menu in self._menus.items()}
        totals: dict[WeightLeaf, Any] = {}
        for matrix, own in expected_distances(found, self._measured.reach).items():
            leaf = self._matrices.leaf_of(matrix)
            totals[leaf] = totals.get(leaf, 0) + own
        return totals

    def _costs(self, matrix: int, menu: tuple[Format, ...]) -> costs.Costs:
        if (found := self._measured.sensitivities.get(matrix)) and found.costs:
            return found.costs
        rows = self._matrices.rows(matrix)
        energies, effects = costs.even_energies(rows.shape[1]), np.zeros(len(rows))
        return costs.costs_of(rows, menu, energies, (effects, effects), self._devices)

    def was_used(self, leaf: WeightLeaf) -> bool:
        return any(matrix in self._measured.reach for matrix in self._matrices.ids_of(leaf))

    def round(self, plan: Plan, allows_underflow: bool = False) -> None:
        self.plan = plan
        self._name = f"rounded-{workdir.fingerprint(list(plan.items()), self._devices)}"
        self._rounded = Rounded(plan, self._matrices, self._store(self._name), allows_underflow)
        with self._devices.active():
            round_in_order(
                self._runs, self._measured, self._measures, self._rounded, self._uses_gptq
            )

    def array(self, place: int) -> Any:
        """That of the result, at this place among the model's arrays. It holds none of them."""
        leaf = self._leaf_at.get(place)
        return self.model.arrays[place] if leaf is None else self._rounded.leaf(leaf)

    def arrays(self) -> Iterator[tuple[str, Any]]:
        return ((path, self.array(place)) for place, path in enumerate(self.model.paths))

    def params(self) -> PyTree:
        leaves = self._matrices.leaves
        return self.model.with_leaves(
            dict(zip(leaves, map(self._rounded.leaf, leaves), strict=True))
        )

    def outputs(
        self, fn: Callable[..., Any], batches: Sequence[Arguments]
    ) -> Iterator[tuple[PyTree, PyTree]]:
        """What `fn` returns with float and with quantized weights. It holds one at a time."""
        for run in runs_of(fn, self.model.params, batches, self._matrices):
            with self._devices.active():
                expected = run.result(self._matrices.float_rows)
                found = run.result(self._rounded.rows)
            yield expected, found

    def discard_result(self) -> None:
        """Leaves only the measurements in the workdir, for a caller that has saved the result."""
        shutil.rmtree(self.folder / self._name)

    def _store(self, name: str) -> Store:
        return Store(self.folder / name, self._devices, can_resume=self._workdir is not None)

    def _description(
        self, wanted: Sequence[WeightLeaf], distance: Distance | None, menus: Menus | None
    ) -> Any:
        traces = {id(run.traced): run.traced for run in self._runs}
        weights = [(leaf.places, leaf.values) for leaf in self._matrices.leaves]
        return (
            [(traced.jaxpr, _distance_jaxpr(distance, traced)) for traced in traces.values()],
            [(list(traces).index(id(run.traced)), run.arguments) for run in self._runs],
            weights,
            [(leaf.places, menus and menus[leaf]) for leaf in wanted],
        )


def _distance_jaxpr(distance: Distance | None, traced: Traced) -> Any:
    if not callable(distance):
        return distance
    outputs = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in traced.jaxpr.out_avals]
    return jax.make_jaxpr(lambda a, b: distance(*map(traced.rebuild_result, (a, b))))(
        outputs, outputs
    )
