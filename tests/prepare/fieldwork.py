"""A linguist's files as they change from round to round, and what a data folder makes of them."""

import os
import time

import pympi

from tests.prepare.sources import read_rows, write_audio, write_csv

# Ana and Ben take turns, so that each one's clips lie between the other's.
TALK = {
    "ana": [(0, 1, "ana one"), (4, 5, "ana two"), (8, 9, "ana three")],
    "ben": [(2, 3, "ben one"), (6, 7, "ben two"), (10, 11, "ben three")],
}


def write_eaf(path, turns, recording=None):
    """An ELAN file with a tier for each speaker, newer than any that was written before it."""
    recording = recording or path.with_suffix(".wav")
    if not recording.exists():
        write_audio(recording, 16 * 16000)
    eaf = pympi.Eaf()
    eaf.add_linked_file(recording.as_uri(), os.path.relpath(recording, path.parent), "audio/x-wav")
    for speaker, own in turns.items():
        eaf.add_tier(speaker, part=speaker)
        for start, end, text in own:
            eaf.add_annotation(speaker, round(1000 * start), round(1000 * end), text)
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    eaf.to_file(str(path))
    os.utime(path, ns=(time.time_ns(),) * 2)
    return path


def write_list(path, rows, header=("path", "text", "speaker")):
    """A table of whole recordings, which are all of one length. Those that exist stay."""
    for name, *_ in rows:
        if not (path.parent / name).exists():
            write_audio(path.parent / name, 8000)
    return write_csv(path, [header, *rows])


def spoken(speakers, count=3, first=0):
    """Rows for `write_list`."""
    numbers = range(first, first + count)
    return [(f"{x}{n}.wav", f"{x} says {'o' * (n + 1)}", x) for x in speakers for n in numbers]


def texts(folder, split):
    return [text for _, _, text in read_rows(folder, split)]


def symbols(folder):
    return (folder / "dict.ltr.txt").read_text("utf-8").split()[::2]


def files_of(folder, split):
    return {path.name: path.read_bytes() for path in folder.glob(f"{split}.*")}
