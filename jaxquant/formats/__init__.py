"""What a quantized array is: elements, packing, scales, and the ways in and out."""
