"""What the benchmarks have in common: ways to measure, and the work that is measured."""
