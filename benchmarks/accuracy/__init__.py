"""Error rates on real speech. Run `python -m benchmarks.accuracy --help`."""
