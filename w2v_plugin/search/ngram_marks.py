"""What every n-gram model has, whichever file it is read from or written to."""

MARKS = ("<unk>", "<s>", "</s>")
NEVER = -99.0  # ARPA's log10 of 0
