"""Timings beside the peers, each with its accuracy. Run `python -m benchmarks --help`."""
