"""Speed and memory, measured against the code that people would otherwise use. Run `python -m benchmarks`."""
