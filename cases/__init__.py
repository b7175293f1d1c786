"""The models and inputs that the tests and the benchmarks share."""
