"""Each benchmark compares things within one run. docs/benchmarks.md gives the methods."""
