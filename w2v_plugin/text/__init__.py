"""Text: reading its files, a model's alphabet, and fairseq's label files and dictionaries."""
