"""Wrote version1/, which every later version must load. It adds files, and never replaces one.

Run it from the repository's root, with `python -m tests.io.data.make_version1`.
"""

from pathlib import Path

import numpy as np

import jaxquant as jq
from harness import reference
from jaxquant import io
from jaxquant.formats.elements import ELEMENTS
from tests.io.trees import every_kind_of_leaf

FOLDER = Path(__file__).with_name("version1")


def case(fmt, shape=(70, 3), dtype="float32", **options):
    w = np.random.RandomState(0).standard_normal(shape).astype(dtype)
    q = jq.quantize(w, fmt, **options)
    return {"weight": q, "expected": reference.decode(q).astype(np.float32)}


trees = {name: [case(name)] for name, element in ELEMENTS.items() if not element.trellis}
trees["table"] = [case(jq.Format(reference.ODD_TABLE))]
trees["options"] = [
    case(jq.Format("int4", group_size=32, offset="int", scale_dtype="bfloat16")),
    case(jq.Format("int5", group_size=32, offset="float", scale_dtype="float16")),
    case(jq.Format("nf4", group_size=16, double_quant=4)),
    case(jq.Format("int8", group_size="tensor"), dtype="bfloat16"),
]
trees["axes"] = [
    case("int4", (3, 40), axis=1),
    case(jq.Format("int4", group_size=8, double_quant=4), (2, 20, 3)),
    case(jq.Format("int8", group_size=8), (3, 2, 5), axis=(2, 0)),
    case(jq.Format("nvfp4"), (2, 2, 20), axis=2, batch_dims=0),
]
trees["tree"] = every_kind_of_leaf()

FOLDER.mkdir(exist_ok=True)
for name, tree in trees.items():
    if not (path := FOLDER / f"{name}.safetensors").exists():
        io.save(path, tree)
