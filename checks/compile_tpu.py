"""Compiles variants of the TPU kernel with the real compiler, with no TPU.

Run it as `unshare -n python -m checks.compile_tpu`, in an environment with `jax[tpu]`.
"""

import dataclasses
import functools
import itertools
import os
import re
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

import jaxquant as jq
from jaxquant import Format
from jaxquant.kernels.pallas_tpu.launch import KERNEL_NAME

# A block outgrows a TPU's registers, so nearly every kernel spills to VMEM, through store slots
# that run beside the arithmetic. Past this share of those slots, the spills begin to set its pace.
SPILL_LIMIT = 0.75

# These only relabel an array, or fetch it into VMEM early and in the same layout.
HARMLESS = ("bitcast", "copy-start", "copy-done", "slice-start", "slice-done", "ConcatBitcast")


@dataclasses.dataclass(frozen=True)
class Variant:
    format: Format
    rows: int
    dtype: str = "bfloat16"
    compute: Literal["int8"] | None = None
    shape: tuple[int, ...] = (4096, 4096)
    activation: Any = None  # Comes with a bias.
    backward: bool = False
    precision: str | None = None

    def __call__(self, x: jax.Array, q: jq.QArray, bias: jax.Array) -> jax.Array:
        if self.activation:
            return jq.dense(x, q, bias, activation=self.activation, compute=self.compute)
        if self.backward:
            primal = jnp.zeros((*x.shape[:-1], q.shape[-2]), x.dtype)
            return jax.vjp(lambda x: jq.matmul(x, q), primal)[1](x)[0]
        return jq.matmul(x, q, compute=self.compute)

    def types(self) -> tuple[Any, ...]:
        *stack, depth, channels = self.shape
        shapes = (*stack, self.rows, channels if self.backward else depth), self.shape, (channels,)
        x, w, bias = (jax.ShapeDtypeStruct(shape, self.dtype) for shape in shapes)
        return x, jax.eval_shape(lambda w: jq.quantize(w, self.format), w), bias


INT4, NF4, INT8 = (
    Format("int4", group_size=128),
    Format("nf4", double_quant=True),
    Format("int8", group_size="channel"),
)
ZERO = Format("int4", group_size=64, offset="int", scale_dtype="bfloat16")
OFFSET = Format("int4", group_size=32, offset="float", scale_dtype="float16")
RAGGED = (1100, 331)

VARIANTS = {
    "int4-1": Variant(INT4, 1),
    "int4-2048-gelu": Variant(INT4, 2048, activation=jax.nn.gelu),
    "int4-1-deep": Variant(INT4, 1, shape=(11008, 4096)),  # XLA puts its channels in the lanes.
    "int4-zero-16-narrow": Variant(ZERO, 16, shape=(576, 1536)),
    "int4-offset-f16-70-ragged-silu": Variant(OFFSET, 70, "float16", None, RAGGED, jax.nn.silu),
    "int4-tensor-f32-300": Variant(Format("int4", group_size="tensor"), 300, "float32"),
    "int4-f32-highest-8": Variant(INT4, 8, "float32", precision="highest"),
    "int4-stack-4": Variant(INT4, 4, shape=(3, 1024, 512)),
    "nf4-1": Variant(NF4, 1),
    "nf4-512-ragged-tanh": Variant(NF4, 512, shape=RAGGED, activation=jnp.tanh),
    "int8-1-sigmoid": Variant(INT8, 1, activation=jax.nn.sigmoid),
    "int8-g96-200": Variant(Format("int8", group_size=96, offset="int"), 200, shape=(1100, 75)),
    "int8-int8-2048-relu": Variant(INT8, 2048, compute="int8", activation=jax.nn.relu),
    "int4-zero-int8-8-ragged": Variant(ZERO, 8, compute="int8", shape=RAGGED),
    "int4-int8-256": Variant(INT4, 256, compute="int8"),
    "nf4-int8-f32-2": Variant(NF4, 2, "float32", "int8"),
    "nf4-backward-2048": Variant(NF4, 2048, backward=True),
    "int8-backward-f16-3-ragged": Variant(INT8, 3, "float16", shape=RAGGED, backward=True),
}


def configure_libtpu(dumps: Path) -> None:
    """Left to itself, libtpu asks a cloud metadata server what it runs on."""
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        sys.exit(f"libtpu must have no network, but {others} exist. Run this under `unshare -n`.")
    os.environ.update(
        JAX_PLATFORMS="cpu",
        TPU_SKIP_MDS_QUERY="true",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_LOG_DIR="disabled",
        LIBTPU_INIT_ARGS=f"--xla_jf_dump_to={dumps} --xla_jf_dump_llo_text=true "
        "--xla_jf_dump_llo_pass_label_regex=final",
    )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program leaves no dump.


def compile_for(device: jax.Device, variant: Variant) -> str:
    sharding = jax.sharding.make_single_device_sharding(device)
    types = jax.tree.map(lambda a: a.update(sharding=sharding), variant.types())
    with jax.default_device(device), jax.default_matmul_precision(variant.precision):
        return jax.jit(variant).lower(*types).compile().as_text() or ""


def readers_of_codes(hlo: str) -> list[str]:
    """The operations that the codes, which are the second parameter, reach unchanged."""
    entry = hlo[hlo.index("\nENTRY") :]
    aliases, readers = set(re.findall(r"%(\S+) = \S+ parameter\(1\)", entry)), []
    pattern = r'%(\S+) = .*? ([a-z-]+)\((%[^)]*)\)(?:, custom_call_target="(\w+)")?'
    for name, operation, operands, target in re.findall(pattern, entry):
        if not aliases.isdisjoint(re.findall(r"%([\w.-]+)", operands)):
            if (target or operation) in HARMLESS:
                aliases.add(name)
            else:
                readers.append(target or operation)
    return readers


def schedule(dumps: Path) -> tuple[int, float]:
    """The last kernel's instruction bundles, and the share of their store slots that spill."""
    path = max(dumps.glob(f"*{KERNEL_NAME}*final_hlo-static-per-bundle-utilization.txt"))
    _, slots, capacities, _, *bundles = path.read_text().strip().splitlines()
    column = slots.split(", ").index("VSTORE:SPILL")
    for dump in dumps.iterdir():
        dump.unlink()
    return len(bundles), np.loadtxt(bundles)[:, column].mean() / int(capacities.split()[column])


def check(device: jax.Device, variant: Variant, dumps: Path) -> tuple[str, list[str]]:
    """The variant's figures, and its faults. The compiler itself fails a kernel that lacks VMEM."""
    hlo, faults = compile_for(device, variant), []
    if len(calls := re.findall(rf"%{KERNEL_NAME}\S* = .*tpu_custom_call.*", hlo)) != 1:
        return "", [f"{len(calls)} Mosaic kernels"]
    if (readers := readers_of_codes(hlo)) != ["tpu_custom_call"]:
        faults.append(f"the codes go to {readers}, and not to the kernel alone")
    bundles, spills = schedule(dumps)
    if spills > SPILL_LIMIT:
        faults.append(f"spills take over {SPILL_LIMIT:.0%} of the store slots")
    vmem = int(re.findall(r'"used_scoped_memory_configs":\[[^]]*"size":"(\d+)"', calls[0])[0])
    return f"{vmem / 2**20:.1f} MiB of VMEM, {bundles} bundles, {spills:.0%} spills", faults


def sharding_faults(devices: list[jax.Device]) -> list[str]:
    """Under `shard_map` each shard runs the kernel. Otherwise XLA's own partitioning serves."""
    mesh, variant, faults = jax.sharding.Mesh(devices, ("model",)), VARIANTS["int4-1"], []
    x, q, bias = variant.types()
    for axis, spec in {"N": jax.P(None, "model"), "K": jax.P("model", None)}.items():
        specs = jq.shardings((x, q, bias), (jax.P(None, spec[0]), spec, jax.P()))
        placed = jax.tree.map(
            lambda a, s: a.update(sharding=jax.NamedSharding(mesh, s)), (x, q, bias), specs
        )
        manual = jax.shard_map(variant, mesh=mesh, in_specs=specs, out_specs=jax.P(None, "model"))
        for fn in (variant, manual):
            with jax.default_device(devices[0]):
                hlo = jax.jit(fn).lower(*placed).compile().as_text() or ""
            if re.search(r"all-gather|all-to-all|collective-permute", hlo):
                faults.append(f"along {axis}, data moves between the devices")
            if fn is manual and "tpu_custom_call" not in hlo:
                faults.append(f"along {axis}, `shard_map` runs no kernel")
    return faults


def elementwise_faults(device: jax.Device) -> list[str]:
    """Two int8 vectors of length 8, far less than one of a TPU's tiles, are added or multiplied."""
    sharding, faults = jax.sharding.make_single_device_sharding(device), []
    q = jax.eval_shape(lambda w: jq.quantize(w, INT8), jax.ShapeDtypeStruct((8,), jnp.float32))
    q = jax.tree.map(lambda a: a.update(sharding=sharding), q)
    for function, scale in itertools.product((jq.add, jq.multiply), (None, 0.1)):
        try:
            with jax.default_device(device):
                jax.jit(functools.partial(function, scale=scale)).lower(q, q).compile()
        except Exception as error:  # Lowering and compiling raise errors of many classes.
            faults.append(f"{function.__name__} with scale={scale}: {error!r}")
    return faults


def main() -> None:
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        configure_libtpu(Path(folder))
        for model in ("v5e", "v6e"):
            devices = topologies.get_topology_desc(f"{model}:2x2", "tpu").devices
            for name, variant in VARIANTS.items():
                try:
                    figures, faults = check(devices[0], variant, Path(folder))
                except Exception as error:  # Mosaic's errors have no public class.
                    figures, faults = "", [repr(error)]
                print(f"{model} {name}: {figures}", *(f"FAILED: {f}" for f in faults), flush=True)
                has_failed |= bool(faults)
            for name, faults in (
                ("sharded", sharding_faults(devices)),
                ("elementwise", elementwise_faults(devices[0])),
            ):
                print(f"{model} {name}: compiled", *(f"FAILED: {f}" for f in faults), flush=True)
                has_failed |= bool(faults)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
