"""A released import path of `shardings`."""

from jaxquant.formats.sharding import shardings

__all__ = ["shardings"]
