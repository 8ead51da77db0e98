"""What helps: each change against a baseline with the same data, recipe and number of updates.

Each run is the demo's recipe, scored with its last checkpoint. The demo's corpus has 395 training,
53 validation and 59 test clips, and the slice of speechocean762 297, 120 and 300. A change's 95%
interval is paired by clip, and leaves out the luck of a training run, which the row for another
seed shows.

Speeds are 0.9, 1 and 1.1, the gain is up to 10 dB, and averaged checkpoints are 10 updates apart.
The searches use trigram models at the default weights, and have a baseline run of their own. A page
is the first 1,000 words of Debian's sayings. The hot words are words of over four letters that the
own text lacks: up to 50 that are spoken in the scored clips, and 50 that are not.

Test rates in per cent, on 2 CPU cores:

                                 The demo      speechocean762
                                WER    CER      WER    CER
    Baseline                   65.9   13.3     37.9   18.9
    Another seed               63.3   11.8     37.8   18.8
    Speed                      69.0   13.6     36.6   18.5
    Gain                       65.5   11.8     41.7   20.6
    Noise                      66.8   13.0     39.3   19.8
    Mean of the last 3         67.2   13.6     37.8   19.2
    Mean of the best 3         67.2   13.6     37.8   19.1

    Greedy                     65.5   13.1     37.6   19.2
    Own text, closed           44.1   16.1     34.5   23.2
    Own text, open             41.5    8.7     30.6   17.9
    Sayings in the language    37.1    8.6     31.7   18.3
    A page of them             61.6   12.4     36.2   19.4
    Sayings in the other one   65.5   13.0     37.4   19.6
    Hot words                  56.3   11.3
    Hot words and own text     31.4    6.9

Of the hot words' 54 uses, the greedy search found 13 without the list and 32 with it. None was
written where it was not said.
"""

from __future__ import annotations

import argparse
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy import corpora, debian, runs
from benchmarks.accuracy.emissions import Output, Scores, output_of
from benchmarks.summary import table
from w2v_plugin.decode.scoring import Errors, interval, total
from w2v_plugin.search import SearchOptions

_PAGE = 1000  # words
_AVERAGED = 3
_HOT_WORDS = 50  # that are spoken, and as many that are not
_HEADER = ["Valid WER", "Valid CER", "Test WER", "Change", "Test CER", "Change"]


class Corpus(NamedTuple):
    data: Path
    language: str
    device: str

    @property
    def baseline(self) -> Path:
        return runs.train(self.data, runs.BASELINE, [], self.device) / "checkpoint_last.pt"

    def outputs(self, model: Path) -> list[Output]:
        return [output_of(model, self.data, name, self.device) for name in ("valid", "test")]

    def lm(self, name: str, lines: Sequence[str] | None = None) -> Path:
        """From the corpus's own text, unless lines are given."""
        text, arpa = self.data / corpora.TEXT, self.data.with_name(f"{name}.arpa")
        if lines is not None:
            (text := arpa.with_suffix(".txt")).write_text("\n".join(lines), encoding="utf-8")
        corpora.w2v("lm", text, arpa, "--overwrite")
        return arpa


def corpora_of(args: argparse.Namespace) -> Iterator[Corpus]:
    print("\n## The demo\n")
    yield Corpus(corpora.demo(args.out / "demo/data", args.out / "prompts"), "Italian", args.device)
    if args.speechocean:
        print("\n## speechocean762\n")
        data = corpora.speechocean(args.out / "speechocean762/data", args.speechocean)
        yield Corpus(data, "English", args.device)


def _table(title: str, rows: dict[str, list[Scores]]) -> str:
    """The first row is the baseline. Intervals are of its rates, and of the others' changes."""
    baseline = next(iter(rows.values()))[1]

    def cells(errors: list[Errors], before: list[Errors]) -> list[str]:
        rate = total(errors).percent
        if errors is before:
            return ["{:.1f} ({:.1f} to {:.1f})".format(rate, *interval(errors)), ""]
        change = rate - total(before).percent
        return [
            f"{rate:.1f}",
            "{:+.1f} ({:+.1f} to {:+.1f})".format(change, *interval(errors, before)),
        ]

    def row(name: str, valid: Scores, test: Scores) -> list[str]:
        tested = (cell for pair in zip(test, baseline, strict=True) for cell in cells(*pair))
        return [name, *(f"{total(errors).percent:.1f}" for errors in valid), *tested]

    return table([title, *_HEADER], (row(name, *scores) for name, scores in rows.items()))


def training(args: argparse.Namespace) -> None:
    """Augmentation and averaging, with the greedy search. It trains five models on each corpus."""
    for corpus in corpora_of(args):
        models = {
            name: runs.train(corpus.data, name, overrides, args.device) / "checkpoint_last.pt"
            for name, overrides in runs.variants(debian.music(args.out)).items()
        }
        for which in ("last", "best"):
            mean = models[f"mean of the {which} {_AVERAGED}"] = corpus.data.with_name(f"{which}.pt")
            if not mean.exists():
                corpora.w2v("average", corpus.baseline.parent, mean, f"--{which}", _AVERAGED)
        rows = {
            name.capitalize(): [output.score(output.texts()) for output in corpus.outputs(model)]
            for name, model in models.items()
        }
        print(_table("Training", rows), flush=True)


def decoding(args: argparse.Namespace) -> None:
    """Language models and hot words, at their default weights, on the baseline's output."""
    for corpus in corpora_of(args):
        own = corpus.lm("own")
        searches = {
            "Greedy": SearchOptions(),
            "Own text, closed": SearchOptions(own, open_vocabulary=False),
            "Own text, open": SearchOptions(own),
        }
        for language in sorted(("English", "Italian"), key=corpus.language.__ne__):
            lines = debian.sayings(args.out, language)
            sizes = accumulate(len(line.split()) for line in lines)
            page = [line for line, size in zip(lines, sizes, strict=True) if size <= _PAGE]
            for name, text in (
                (f"{language} sayings", lines),
                (f"A page of {language} sayings", page),
            ):
                searches[f"{name}, open"] = SearchOptions(corpus.lm(name, text))
        outputs, rows = corpus.outputs(corpus.baseline), {}
        for name, options in searches.items():
            search = options.search(outputs[0].vocabulary)
            rows[name] = [output.score(output.texts(search)) for output in outputs]
        notes = []
        for name, lm in (("Hot words", None), ("Hot words and own text", own)):
            tried = [_with_hot_words(corpus, output, lm, args.out) for output in outputs]
            rows[name] = [scores for scores, _ in tried]
            notes.append(f"{name}, on the test clips: {tried[1][1]}")
        print(_table("Search", rows), *notes, sep="\n\n", flush=True)


def _with_hot_words(
    corpus: Corpus, output: Output, lm: Path | None, out: Path
) -> tuple[Scores, str]:
    """Words of over four letters that the corpus's text lacks: some spoken, and some not."""
    known = set((corpus.data / corpora.TEXT).read_text(encoding="utf-8").split())
    spoken = set(" ".join(output.references).split())
    others = set(" ".join(debian.sayings(out, corpus.language)).split()) - spoken
    hot: list[str] = []
    for words in (spoken, others):
        fit = sorted(
            x for x in words - known if len(x) > 4 and {*x} <= {*output.vocabulary.symbols}
        )
        hot += random.Random(0).sample(fit, min(_HOT_WORDS, len(fit)))

    def counts(texts: list[str]) -> list[Counter[str]]:
        return [Counter(word for word in text.split() if word in hot) for text in texts]

    wanted, figures = counts(output.references), []
    for phrases in ((), hot):
        options = SearchOptions(lm, hot_words=phrases)
        texts = output.texts(options.search(output.vocabulary))
        pairs = list(zip(counts(texts), wanted, strict=True))
        right, wrong = (
            sum((a & b).total() for a, b in pairs),
            sum((a - b).total() for a, b in pairs),
        )
        figures.append(f"{right} right and {wrong} false")
    uses = sum(x.total() for x in wanted)
    return output.score(texts), f"of {uses} uses, {figures[0]} without them, {figures[1]} with them"
