"""Finds where the words of a known text are spoken."""
