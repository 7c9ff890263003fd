"""Models in plain JAX, and the demo that quantizes one. They need the `examples` extra."""
