"""Files: jaxquant's own checkpoints, and those of other libraries."""

from jaxquant.io import export
from jaxquant.io.bitsandbytes import load_bitsandbytes
from jaxquant.io.checkpoint import load, save
from jaxquant.io.gguf import gguf_metadata, load_gguf
from jaxquant.io.peft import load_peft
from jaxquant.io.peft_writer import save_peft
from jaxquant.io.pretrained import load_pretrained
from jaxquant.io.pretrained_writer import save_pretrained

__all__ = [
    "gguf_metadata",
    "load",
    "load_bitsandbytes",
    "load_gguf",
    "load_peft",
    "load_pretrained",
    "save",
    "save_peft",
    "save_pretrained",
]

export.register()
