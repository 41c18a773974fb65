"""Programs that the benchmarks run in pods. Each prints the times at which things happen."""
