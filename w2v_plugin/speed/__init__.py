"""Measures training on this machine, beside stock fairseq, with nothing from outside."""
