"""A released import path of `report`."""

from jaxquant.calibration.report import report

__all__ = ["report"]
