"""Measurements of w2v_plugin beside its peers. Run `python -m benchmarks --help`."""
