"""Files: jaxquant's own checkpoints, and those of bitsandbytes and llama.cpp."""

from jaxquant.io import export
from jaxquant.io.bitsandbytes import load_bitsandbytes
from jaxquant.io.checkpoint import load, save
from jaxquant.io.gguf import load_gguf

__all__ = ["load", "load_bitsandbytes", "load_gguf", "save"]

export.register()
