"""How weights are chosen: which leaves to quantize, along which axes, and from what data."""
