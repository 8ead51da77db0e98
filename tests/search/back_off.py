"""Random n-gram models, and their scores by the definition of backing off."""

import random

import pytest


def random_model(seed, order, size, words=12, drop_contexts=False):
    """Maps n-grams to a log10 probability and a back-off. Many lack their suffix, as if pruned."""
    draw = random.Random(seed)
    names = [f"{'wé'[n % 2] * (n % 19)}{n}" for n in range(words)]
    level = [(word,) for word in ["<s>", "</s>", "<unk>", *names]]
    draw.shuffle(level)
    model = {}
    for n in range(1, order + 1):
        for gram in level:
            backoff = draw.choice([0, round(draw.uniform(-1, 0.05), 3)]) if n < order else 0
            model[gram] = round(draw.uniform(-4, -0.5), 3), backoff
        contexts = [gram for gram in level if gram[-1] != "</s>"] or [(names[0],) * n]
        grams = ((*draw.choice(contexts), draw.choice([*names, "</s>"])) for _ in range(size))
        level = list(dict.fromkeys(grams))
    dropped = {x for x in model if drop_contexts and 1 < len(x) < order and draw.random() < 0.3}
    return {gram: scores for gram, scores in model.items() if gram not in dropped}


def parts(model):
    """Returns each n-gram and every stretch of one."""
    return {x[a:b] for x in model for a in range(len(x)) for b in range(a + 1, len(x) + 1)}


def arpa_text(model):
    levels = [[x for x in model if len(x) == n] for n in range(1, max(map(len, model)) + 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(level)}" for n, level in enumerate(levels, 1))]
    for n, level in enumerate(levels, 1):
        lines += ["", f"\\{n}-grams:"]
        for gram in level:
            score, backoff = model[gram]
            lines.append(f"{score}\t{' '.join(gram)}" + f"\t{backoff}" * bool(backoff))
    return "\n".join([*lines, "", "\\end\\", ""])


def sentences(model, count=60):
    """Yields runs of the model's own n-grams."""
    draw, grams = random.Random(0), list(model)
    for _ in range(count):
        yield [word for gram in draw.choices(grams, k=4) for word in gram]


def assert_backs_off(ngrams, model):
    """Checks each word's score, its n-gram's length, and the history that is kept."""
    implied = parts(model)
    bearing = {x[:-1] for x in implied} | {x for x in model if model[x][1]}

    def score(gram):
        return (
            model[gram][0] if gram in model else model.get(gram[:-1], (0, 0))[1] + score(gram[1:])
        )

    assert ngrams.order == max(map(len, model))
    for (word,) in (x for x in model if len(x) == 1):
        assert ngrams.unigrams[ngrams.ids[word]] == pytest.approx(model[word,][0], abs=1e-5)
    for sentence in sentences(model):
        said, history = ("<s>",), ngrams.start
        for word in sentence:
            whole = tuple(ngrams.ids[x] for x in reversed(said))
            said = (*said, word)[-ngrams.order :]
            ends = [said[n:] for n in range(len(said) + 1)]
            found = ngrams.score(history, ngrams.ids[word])
            assert found == ngrams.score(whole, ngrams.ids[word])
            log, length, history = found
            assert abs(log - score(said)) < 1e-4
            assert length == max(len(x) for x in ends if x in implied)
            assert len(history) == max(len(x) for x in ends if x in bearing)


def assert_like_kenlm(ngrams, path, model):
    """KenLM's bindings hide a state's words, so states and histories must pair off one to one."""
    kenlm = pytest.importorskip("kenlm")
    theirs, pairs = kenlm.Model(str(path)), set()
    for sentence in sentences(model):
        history = ngrams.start
        theirs.BeginSentenceWrite(state := kenlm.State())
        for word in sentence:
            expected = theirs.BaseFullScore(state, word, state := kenlm.State())
            log, length, history = ngrams.score(history, ngrams.ids[word])
            assert abs(log - expected.log_prob) < 1e-4 and length == expected.ngram_length
            pairs.add((history, state))
    assert len(pairs) == len({x for x, _ in pairs}) == len({x for _, x in pairs})
