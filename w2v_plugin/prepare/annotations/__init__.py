"""Readers of the files that give the times of what is said in one long recording."""
