"""LongBench v1 (Bai et al., 2023): its tasks, metrics and files."""
