"""The data folder: its manifests, labels and vocabulary, and their checks."""
