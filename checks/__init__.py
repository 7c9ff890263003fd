"""Checks of the kernels that need a real compiler or a real device."""
