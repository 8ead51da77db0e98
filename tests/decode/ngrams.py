"""Small language models for tests."""


def write_arpa(path, unigrams, bigrams=None):
    """Takes log10 probabilities. Nothing backs off at a cost, so scores are easy to add by hand."""
    unigrams = {"<unk>": -5.0, "<s>": -99.0, "</s>": -1.0, **unigrams}
    bigrams = {"<s> </s>": -1.0, **(bigrams or {})}
    lines = ["\\data\\", f"ngram 1={len(unigrams)}", f"ngram 2={len(bigrams)}", "", "\\1-grams:"]
    lines += [f"{score}\t{word}\t0" for word, score in unigrams.items()]
    lines += ["", "\\2-grams:", *(f"{score}\t{pair}" for pair, score in bigrams.items())]
    path.write_text("\n".join([*lines, "", "\\end\\", ""]), encoding="utf-8")
    return path
