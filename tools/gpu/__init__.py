"""`make gpu`: the tests and benchmarks that need a GPU, in runs of under ten minutes."""
