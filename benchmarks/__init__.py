"""Speed as ratios from interleaved runs. `make bench` runs them all."""
