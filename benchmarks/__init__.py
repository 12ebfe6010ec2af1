"""Speed and memory, as ratios beside a peer in one run. `python -m benchmarks --help` lists them."""
