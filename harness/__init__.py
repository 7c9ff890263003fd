"""What the tests, checks and benchmarks share: references, variants, and views of programs."""
