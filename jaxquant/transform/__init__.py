"""Running an unchanged function on quantized weights, and finding those weights."""
