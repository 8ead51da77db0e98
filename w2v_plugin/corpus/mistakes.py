"""Finds the mistakes that stop a run at its start, and words them with the way to go on."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from w2v_plugin.corpus.report import Check, Mistake, counted, listed
from w2v_plugin.corpus.split import Split
from w2v_plugin.text.files import quoted, tidy
from w2v_plugin.text.vocabulary import UNKNOWN, Vocabulary

# Unknown symbols are more than strays above this share of the labels, which is about one word in
# twenty. A small split must also have so many of them, or so many different ones.
_MANY_SHARE, _MANY_LABELS, _MANY_SYMBOLS = 0.01, 10, 5
_FEWEST_CLIPS = 10


def way_past(checks: Collection[Check], skipped: Collection[Check] = ()) -> str:
    """Returns the setting that skips these checks, besides those that are skipped already."""
    names = (check.value for check in Check if check in checks or check in skipped)
    return f"task.skip_checks={','.join(names)}"


def describe_mistakes(mistakes: Sequence[Mistake], skipped: Collection[Check] = ()) -> list[str]:
    """Returns an error for each mistake whose check is not skipped."""
    left = [mistake for mistake in mistakes if mistake.check not in skipped]
    setting = way_past([mistake.check for mistake in left], skipped)
    return [f"{mistake.text} To train on it as it is, add {setting}" for mistake in left]


def training_mistakes(splits: Sequence[Split], vocabulary: Vocabulary) -> Iterator[Mistake]:
    """Yields what is wrong only in training. A held-out split may well have unseen symbols."""
    known = set(map(tidy, vocabulary.symbols))
    for split in splits:
        unknown = {x: n for x, n in split.frequencies.most_common() if x not in known}
        labels = sum(unknown.values())
        share = labels / max(1, split.frequencies.total())
        if share > _MANY_SHARE and (labels >= _MANY_LABELS or len(unknown) >= _MANY_SYMBOLS):
            yield Mistake(
                Check.DICTIONARY,
                f"{split.name}.{split.label_kind}: the dictionary lacks {share:.1%} of the labels, "
                f"so the model would learn to write {UNKNOWN} for "
                f"{listed(map(quoted, unknown), len(unknown), 20)}. Add them to the dictionary, "
                "or correct the labels.",
            )
    # The splits count together, as one of them may hold only noise.
    empty, clips = sum(int((x.label_counts == 0).sum()) for x in splits), sum(map(len, splits))
    if empty >= _FEWEST_CLIPS and 2 * empty > clips:
        yield Mistake(
            Check.EMPTY_LABELS,
            f"{empty:,} of the {counted(clips, 'clip')} of {', '.join(x.name for x in splits)} "
            "have an empty transcript, so the model would learn to write nothing. Write their "
            "labels, or delete these clips.",
        )
