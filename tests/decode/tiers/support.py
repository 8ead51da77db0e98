"""A stand-in for a model that hears tones as words, and other people's readers of tiers."""

import numpy as np
import pympi
import pytest
import soundfile
from praatio import textgrid

from w2v_plugin.decode.transcript import AlignedWord, Alignment, Transcript, Word

both = pytest.mark.parametrize("suffix", ["eaf", "TextGrid"])
RATE, FRAME = 16000, 320
# A word sounds as a square wave with its number for a height.
LEXICON = {"one": 0.9, "two": 0.9, "three": 0.8, "hm": 0.2, "eh": 0.4, '<é&"猫\x01>': 0.9}
ODD = r'<é&"猫\x01>'
SPEECH = [(0.5, "one"), (1.0, "two"), (3.0, "three"), (3.5, "hm"), (6.0, "two"), (6.5, "one")]


def speak(path, *channels, seconds=8):
    """Writes a recording. Each channel is a list of words with their starts; they last 0.3 s."""
    sound = np.zeros((seconds * RATE, len(channels)))
    for channel, words in enumerate(channels):
        for start, word in words:
            height = (1 + list(LEXICON).index(word)) / 10
            sound[round(start * RATE) :][:4800, channel] = np.tile([height, -height], 2400)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, sound, RATE)
    return path


class ToneRecognizer:
    """It hears every word at its true time, so a test can tell which sound it was given."""

    sample_rate, has_language_model = RATE, False

    def stream(self, audio, sample_rate=None, progress=None):
        return map(self._hear, audio)

    def align(self, audio, text, sample_rate=None, progress=None):
        """Gives the text's words the times of those heard. Further speech is not in the text."""
        heard, typed = self._hear(audio), text.split()
        pairs = zip(typed, heard.words, strict=False)
        words = [AlignedWord(word, x.start, x.end, x.confidence, True) for word, x in pairs]
        words += [
            AlignedWord(x, words[-1].end, words[-1].end, 0, False) for x in typed[len(words) :]
        ]
        extra = tuple((x.start, x.end) for x in heard.words[len(typed) :])
        return Alignment(text, tuple(words), heard.duration, extra)

    def _hear(self, audio):
        sound = soundfile.read(audio)[0] if isinstance(audio, str) else audio
        heights = np.rint(10 * abs(sound[FRAME // 2 :: FRAME])).astype(int)
        edges = np.flatnonzero(np.diff(heights, prepend=0, append=0))
        words = [
            Word(word, start / 50, stop / 50, LEXICON[word])
            for start, stop in zip(edges.tolist(), edges[1:].tolist(), strict=False)
            if heights[start]
            for word in [list(LEXICON)[heights[start] - 1]]
        ]
        return Transcript(" ".join(word.text for word in words), tuple(words), len(sound) / RATE)


def read(path):
    """Returns each tier's annotations that have text, by pympi or praatio."""
    if str(path).endswith(".eaf"):
        eaf = pympi.Eaf(str(path))
        tiers = {name: eaf.get_annotation_data_for_tier(name) for name in eaf.get_tier_names()}
        return {
            name: sorted((x[0] / 1000, x[1] / 1000, x[2]) for x in tier if x[2])
            for name, tier in tiers.items()
        }
    grid = textgrid.openTextgrid(str(path), includeEmptyIntervals=True)
    assert grid.validate()
    return {tier.name: [tuple(x) for x in tier.entries if x.label] for tier in grid.tiers}


def texts(path, tier):
    return [annotation[-1] for annotation in read(path)[tier]]


def write(path, tiers, seconds=8, form="long_textgrid", has_default=True):
    """Writes independent tiers, by pympi or praatio. In ELAN, `tx@ana` has that participant."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".eaf":
        eaf = pympi.Eaf()
        if not has_default:
            eaf.remove_tier("default")
        for name, entries in tiers.items():
            eaf.add_tier(name, part=name.partition("@")[2] or None)
            for start, end, text in entries:
                eaf.add_annotation(name, round(1000 * start), round(1000 * end), text)
        eaf.to_file(str(path))
        return path
    grid = textgrid.Textgrid()
    for name, entries in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, entries, 0, seconds))
    grid.save(str(path), form, includeBlankSpaces=True)
    return path


def rewrite(path, changes):
    """Saves a file of independent tiers anew. Each change is a tier's annotations, or None."""
    tiers = {name: x for name, x in (read(path) | changes).items() if x is not None}
    path.unlink()
    write(path, tiers, has_default=False)


def correct(path, tier, old, new):
    """Changes one annotation's text, and saves the whole file anew as an editor would."""
    if path.suffix == ".eaf":
        eaf = pympi.Eaf(str(path))
        aligned = eaf.tiers[tier][0]
        key = next(key for key, one in aligned.items() if one[2] == old)
        aligned[key] = (*aligned[key][:2], new, None)
        path.unlink()
        eaf.to_file(str(path))
        return
    grid = textgrid.openTextgrid(str(path), includeEmptyIntervals=True)
    entries = list(grid.getTier(tier).entries)
    place = [entry.label for entry in entries].index(old)
    entries[place] = entries[place]._replace(label=new)
    grid.replaceTier(tier, grid.getTier(tier).new(entries=entries))
    grid.save(str(path), "long_textgrid", includeBlankSpaces=True)
