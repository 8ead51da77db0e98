"""The update, its optimizer, parallelism, metrics and the plan. Nothing here knows fairseq."""
