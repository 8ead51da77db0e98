"""A training run: the loop, its data and plan, saving and resuming, and progress. No fairseq."""
