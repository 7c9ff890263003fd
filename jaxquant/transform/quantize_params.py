"""A released import path of `quantize_params`."""

from jaxquant.calibration.quantize_params import quantize_params

__all__ = ["quantize_params"]
