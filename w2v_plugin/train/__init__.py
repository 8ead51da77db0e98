"""One update: the step, its optimizer, parallelism and memory, and the checks of all that."""
