"""The back ends that multiply by packed weights, and the choice among them."""
