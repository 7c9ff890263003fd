"""Files: jaxquant's own checkpoints."""

from jaxquant.io.checkpoint import load, save

__all__ = ["load", "save"]
