"""A data folder: its manifests and splits, their checks, and the clips that a run takes."""
