"""One module for each section of docs/benchmarks.md, which describes its method."""
