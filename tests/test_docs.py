import pathlib
import re

import jax
import pytest

ROOT = pathlib.Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page", ["README.md", "docs/formats.md", "docs/models.md", "docs/kernels.md"]
)
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    with jax.numpy_rank_promotion("allow"):
        exec(compile("\n".join(blocks), page, "exec"), {})
