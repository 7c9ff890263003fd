"""Re-exports `jaxquant.formats.explicit`."""

from jaxquant.formats.explicit import explicit_mesh, float_type, with_result_sharding

__all__ = ["explicit_mesh", "float_type", "with_result_sharding"]
