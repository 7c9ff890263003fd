"""What the tests, checks and benchmarks share: the float64 reference and the GPU variants."""
