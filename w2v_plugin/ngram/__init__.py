"""N-gram language models: building them from text, and opening those of other tools."""
