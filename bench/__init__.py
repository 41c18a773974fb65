"""The benchmarks. docs/benchmarks.md has their methods and results."""
