"""torch-xla, on a TPU or a CPU. Importing any module here needs it."""
