"""The `w2v` command: arguments and printing only."""
