"""Gives words of pieces the time that it takes to say them.

CTC writes a piece in one frame, near its start, however many letters it has. It writes a comma or a
full stop somewhere in the pause that follows.
"""

from __future__ import annotations

from collections.abc import Sequence

from w2v_plugin.search.greedy import Span
from w2v_plugin.search.pieces import UNSPOKEN_MARK
from w2v_plugin.text.vocabulary import Vocabulary

# The 20 ms steps before a piece's frame and after it, for each letter beyond those that the frame
# holds. With these, Parakeet and Granite agree best with a model of letters.
BEFORE, AFTER, HELD = 1.0, 2.4, 2


def spoken_times(
    words: Sequence[Span], vocabulary: Vocabulary, steps: int, frames: int
) -> list[Span]:
    """Returns the words of a recording of so many frames, each grown into the blanks around it."""
    if vocabulary.post_process != "sentencepiece":
        return list(words)
    sounds = [[x for x in word.parts if UNSPOKEN_MARK.sub("", x.text)] or [word] for word in words]
    limits = [*(parts[0].start for parts in sounds[1:]), frames]
    timed: list[Span] = []
    for word, parts, limit in zip(words, sounds, limits, strict=False):
        first, last = parts[0], parts[-1]
        earliest = min(timed[-1].stop, first.start) if timed else 0
        start = max(first.start - _frames(first, BEFORE / steps), earliest)
        stop = max(min(last.stop + _frames(last, AFTER / steps), limit), last.stop)
        inside = (
            x._replace(start=min(max(x.start, start), stop), stop=min(max(x.stop, start), stop))
            for x in word.parts
        )
        timed.append(word._replace(start=start, stop=stop, parts=tuple(inside)))
    return timed


def _frames(piece: Span, for_a_letter: float) -> int:
    return int(max(len(piece.text) - HELD, 0) * for_a_letter)
