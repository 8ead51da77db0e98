"""Divides clips into splits, so that no speaker and no sound is both trained on and scored.

A source keeps its own splits, which the names of its files, folders or cells show. Where it has
none for validation, some clips are held out. Once an earlier run has chosen those, no clip of that
run moves and no more are held out, so new clips of a held-out speaker are trained on.
"""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from w2v_plugin.corpus.duplicates import find_same_sound, hash_excerpts
from w2v_plugin.corpus.split import ROLES, role_of
from w2v_plugin.errors import InputError, printable
from w2v_plugin.prepare import Clip, SplitOptions, Splits, grouped
from w2v_plugin.prepare.report import Findings, count

VALID_SHARE = 0.1
# Validation runs many times in a training, and more clips than this add nothing to its score.
MAX_VALID_CLIPS = 3000
# A speaker with several roles gets the last: the scores stay those of the sources' own clips.
_ROLES_BY_PRIORITY = ("train", "valid", "test")
# The first of these that has a sound keeps it, so that a corpus's own test set stays whole.
_KEEPING_ORDER = ("test", "valid", "train", "")
_FILLER = ("manifest", "metadata", "data", "set", "split")
# What follows the role in the name of a subset, and hardly in any other name.
_SUBSET = re.compile(
    r"[a-z]+\d*(_(clean|other|noisy|hard|easy|seen|unseen|small|medium|large|full|all|part"
    r"|[a-z]{1,2}|[a-z]*\d+[a-z]*))*"
)
_COMMON_NAMES = ("data", "metadata", "manifest", "corpus", "list", "text", "transcripts", "wav")


def make_splits(clips: Sequence[Clip], options: SplitOptions, findings: Findings) -> Splits:
    """Returns the source's splits, and `train` and `valid` wherever they can be had."""
    splits = grouped((clip.split or "train", clip) for clip in clips)
    unnamed = [clip.where for clip in clips if not clip.split]
    if 0 < len(unnamed) < len(clips) and not any(clip.is_earlier for clip in clips):
        findings.lists["In no split of the source, so put in train"] += unnamed

    # Subsets such as train_clean_100 keep their names, and every recipe still finds its splits.
    for role in ("train", "valid"):
        parts = [name for name in splits if role_of(name) == role]
        if parts and role not in parts:
            splits[role] = [clip for name in parts for clip in splits[name]]
            findings.notes.append(f"`{role}` holds the clips of {' and '.join(parts)}.")

    if "train" in splits and "valid" not in splits:
        splits["valid"] = _hold_out(splits["train"], options, findings)
        held = set(map(id, splits["valid"]))
        for name in [name for name in splits if role_of(name) == "train"]:
            splits[name] = [clip for clip in splits[name] if id(clip) not in held]
    elif options != SplitOptions():
        raise InputError(
            f"the source has its own splits ({', '.join(splits)}), so --valid-share, --seed and "
            "--ignore-speakers have nothing to do. Drop them, or give one split as the source."
        )
    elif "train" not in splits:
        findings.notes.append(
            "No split is named train. To divide one split into train and valid, give its folder "
            "or table as the source, or use --split-column none."
        )
    return _in_order(splits)


def note_speakers(splits: Splits, findings: Findings) -> None:
    """Names the speakers of the held-out splits, and those of them who are trained on too."""
    trained = {clip.speaker for clip in splits.get("train", ())}
    for name in ("valid", "test"):
        speakers = {clip.speaker for clip in splits.get(name, ())} - {""}
        if unheard := sorted(speakers - trained):
            findings.lists[f"Speakers held out in {name}"] += unheard
        if heard := sorted(speakers & trained):
            heading = f"Speakers in both train and {name} (held out, but heard in training)"
            findings.lists[heading] += heard


def _in_order(splits: Splits) -> Splits:
    order = sorted(splits, key=lambda name: (name != "train", name != "valid", name))
    return {name: splits[name] for name in order if splits[name]}


def _hold_out(
    clips: list[Clip], options: SplitOptions, findings: Findings, of: str = ""
) -> list[Clip]:
    """Returns the clips for validation: whole speakers if possible, or else whole sentences."""
    if options.valid_share == 0 or not clips:
        return []
    total, clips = len(clips), _references(clips)
    usual = min(VALID_SHARE * len(clips), MAX_VALID_CLIPS)
    wanted = usual if options.valid_share is None else options.valid_share * len(clips)
    keys: dict[str, Callable[[Clip], str]] = {
        "speaker": lambda clip: clip.speaker or f"\n{clip.text}",
        "sentence": lambda clip: clip.text,
        "clip": lambda clip: f"{clip.origin.recording or clip.audio}{clip.span}",
    }
    if options.ignore_speakers or len({clip.speaker for clip in clips} - {""}) < 2:
        del keys["speaker"]
    for unit, key in keys.items():
        sizes = Counter(map(key, clips))
        # Drafts stay in training, so beside them even a single clip can be held out.
        if len(sizes) > 1 or (unit == "clip" and total > len(clips)):
            seed = options.seed or 0
            held = _choose_groups(sizes, wanted, seed) or set(sizes)
            valid = [clip for clip in clips if key(clip) in held]
            share = len(valid) / total
            note = f"Held out {share:.0%}{of} as valid, by {unit}, with seed {seed}."
            if unit == "speaker" and len(valid) > 2 * max(wanted, 1):
                note += " Every speaker has many clips; --ignore-speakers holds out fewer."
            findings.notes.append(note)
            return valid
    raise InputError("one clip cannot make two splits. Add clips, or use --valid-share 0.")


def _references(clips: Sequence[Clip]) -> list[Clip]:
    """Returns the clips that may be held out: a model's drafts only if there are no others."""
    return [clip for clip in clips if not clip.is_draft] or list(clips)


def _choose_groups(sizes: Counter[str], wanted: float, seed: int) -> set[str]:
    """Returns some groups, never all, whose sizes add up to about `wanted`."""
    # A hash, unlike a shuffle, depends on neither the order of the rows nor Python's version.
    hashes = {x: hashlib.sha256(f"{seed} {x}".encode(errors="replace")).digest() for x in sizes}
    order = sorted(sizes, key=hashes.__getitem__)
    held: set[str] = set()
    total = 0
    for key in order:
        if total < wanted and total + sizes[key] <= 1.25 * wanted and len(held) < len(order) - 1:
            held.add(key)
            total += sizes[key]
    # Tiny groups beside large ones can fall far short. One larger group is the lesser evil.
    if total < wanted / 2 and len(held) < len(order) - 1:
        held.add(min((key for key in order if key not in held), key=sizes.__getitem__))
    return held


def merge_splits(clips: Sequence[Clip], options: SplitOptions, findings: Findings) -> Splits:
    """Returns the splits of each corpus, such as `train_NAME`, and the joint ones of all."""
    is_growing = any(clip.is_earlier for clip in clips)
    movable = [clip for clip in clips if not is_growing or (clip.split and not clip.is_earlier)]
    for clip in clips:
        role = role_of(clip.split or "train")
        clip.split = role if role in ("train", "valid") else clip.split
    corpora = grouped((clip.corpus, clip) for clip in clips)
    without_valid = [name for name in corpora if all(c.split != "valid" for c in corpora[name])]
    is_asked = options.valid_share is not None or options.seed is not None
    if not without_valid and is_asked:
        raise InputError(
            "every source has its own validation split, so --valid-share and --seed have nothing "
            "to do. Drop them."
        )
    if not is_asked and any(clip.is_earlier and clip.split == "valid" for clip in clips):
        without_valid = []
    shared = set() if options.ignore_speakers else set(_shared_speakers(clips))
    if shared:
        _unite_speakers(movable, findings)

    references = _references(clips)
    for name in without_valid:
        own = (clip for clip in references if clip.corpus == name)
        train = [clip for clip in own if clip.split == "train" and clip.speaker not in shared]
        speakers = {clip.speaker for clip in train} - {""}
        # One speaker's clips would have to be divided, or all be held out.
        if len(train) > 1 and (len(speakers) != 1 or options.ignore_speakers):
            for clip in _hold_out(train, options, findings, f" of {name}"):
                clip.split = "valid"
    if all(clip.split != "valid" for clip in clips):
        for clip in _hold_out([c for c in clips if c.split == "train"], options, findings):
            clip.split = "valid"

    splits = grouped((f"{clip.split}_{clip.corpus}", clip) for clip in clips)
    splits |= grouped((role, clip) for clip in clips if (role := role_of(clip.split)))
    return _in_order(splits)


def _shared_speakers(clips: Sequence[Clip]) -> dict[str, list[Clip]]:
    """Returns the clips of each speaker who is in several corpora."""
    by_speaker = grouped((c.speaker, c) for c in clips if c.speaker and role_of(c.split))
    return {name: said for name, said in by_speaker.items() if len({c.corpus for c in said}) > 1}


def _unite_speakers(clips: Sequence[Clip], findings: Findings) -> None:
    """Gives each speaker of several corpora one role."""
    by_speaker = _shared_speakers(clips)
    heading = (
        "Moved, as the speaker is held out in another source "
        "(if these are different people, add --separate-speakers)"
    )
    for name in sorted(by_speaker):
        role = max((role_of(clip.split) for clip in by_speaker[name]), key=_ROLES_BY_PRIORITY.index)
        if moved := [clip for clip in by_speaker[name] if role_of(clip.split) != role]:
            findings.lists[heading].append(f"{count(len(moved), 'clip')} of {name} to {role}")
        for clip in moved:
            clip.split = role


def find_copies(splits: Splits, findings: Findings) -> list[Clip]:
    """Returns the clips to leave out because another split has their sound, and lists each.

    Subsets of one role, such as `train_clean` and `train_other`, may share clips. The audio must
    have been cut and written: parts and embedded recordings are then compared as any file is.
    An earlier clip keeps its sound from a new one, and stored clips are compared only with others.
    """
    places = {id(clip): (clip, name) for name, members in splits.items() for clip in members}
    rank = {name: _KEEPING_ORDER.index(role_of(name)) for name in splits}
    fresh = grouped((c.resampled, rank[name]) for c, name in places.values() if not c.is_stored)
    sides = {length: set(ranks) for length, ranks in fresh.items()}
    compared = [
        (clip, name)
        for clip, name in places.values()
        if not clip.is_stored or sides.get(clip.resampled, set()) - {rank[name]}
    ]
    if not compared:
        return []
    clips, names = zip(*compared, strict=True)
    ranks = np.array([rank[name] for name in names])
    samples = np.array([clip.resampled for clip in clips])
    known = np.array([clip.origin.excerpt for clip in clips], np.int64)
    originals: dict[int, int] = {}
    for group in find_same_sound(lambda n: clips[n].audio, samples, ranks, known=known):
        first = min(
            group, key=lambda n: (not clips[n].is_stored, not clips[n].is_earlier, ranks[n])
        )
        originals |= {
            n: first for n in group if ranks[n] != ranks[first] and not clips[n].is_stored
        }

    def describe(n: int) -> str:
        copy, original = clips[n], clips[originals[n]]
        remark = ", with another text" * (copy.text != original.text)
        return f"{copy.where} ({names[n]}) is {original.where} ({names[originals[n]]}){remark}"

    training = np.flatnonzero(ranks == _KEEPING_ORDER.index("train")).tolist()
    total = sum(role_of(name) == "train" for _, name in places.values())
    if training and sum(n in originals for n in training) == total:
        raise InputError(
            "nothing was written, because every training clip has the sound of a held-out one: "
            f"{printable(describe(training[0]))}. Check the audio's paths, or add other recordings."
        )
    for n in sorted(originals):
        findings.left_out["the same sound is in another split"].append(describe(n))
    return [clips[n] for n in originals]


def remember_held_out(splits: Splits) -> None:
    """Notes each held-out clip's excerpt, so that later additions need not read its audio."""
    held = (clip for name, clips in splits.items() if role_of(name) != "train" for clip in clips)
    clips = list({id(clip): clip for clip in held if not clip.origin.excerpt}.values())
    samples = np.array([clip.resampled for clip in clips])
    excerpts = hash_excerpts(lambda n: clips[n].audio, samples, np.arange(len(clips)))
    for clip, excerpt in zip(clips, excerpts.tolist(), strict=True):
        clip.origin = clip.origin._replace(excerpt=excerpt)


@lru_cache(maxsize=1024)
def split_name(written: str) -> str:
    """Returns a name fit for a file and Hydra: `Dev` is `valid`, `dev-other` is `dev_other`."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", written).lower())
    name = "_".join([word for word in words if word not in _FILLER] or words)
    return ROLES.get(name, name)


def splits_of_folders(names: Sequence[str]) -> dict[str, str]:
    """Returns the splits among folders that lie side by side.

    `Dev Team` and `test-tones` only start like one. A name with more words counts if the words are
    those of subsets, or if a folder for training lies beside it.
    """
    found = {name: split for name in names if role_of(split := split_name(name))}
    # Training data ends up in `train` either way, so those names need no proof.
    has_train = any(
        role_of(split) == "train" and (" " not in name or _SUBSET.fullmatch(split))
        for name, split in found.items()
    )
    return {name: split for name, split in found.items() if has_train or _SUBSET.fullmatch(split)}


def without_shard_number(stem: str) -> str:
    """Returns `train` for `train-00000-of-00002`, as the Hugging Face hub names its files."""
    return re.sub(r"[-_.]\d+-of-\d+.*|[-_.]\d{4,}$", "", stem)


def split_of_file(stem: str) -> str:
    """Returns the split that a file is named after, also behind a corpus's name: `an4_train`."""
    name = split_name(stem)
    return name if role_of(name) else ROLES.get(name.rpartition("_")[2], "")


def name_sources(paths: Sequence[Path]) -> list[tuple[str, str]]:
    """Returns each source's corpus and split: `a/train.csv` and `a/dev.csv` are splits of `a`."""
    homes, splits = [], []
    for path in map(Path.absolute, paths):
        stem = without_shard_number(path.stem) if path.suffix == ".parquet" else path.stem
        as_folder = splits_of_folders([path.name]).get(path.name, "")
        split = as_folder if path.is_dir() else split_of_file(stem)
        home = path if path.is_dir() else path.parent / stem
        if part := next((name for name in path.parts if name.startswith("split=")), None):
            # Partitioned Parquet has the split's folder above others: split=dev/language=deu_Latn.
            folder = path if path.is_dir() else path.parent
            split, home = split_name(part), Path(*(name for name in folder.parts if name != part))
        elif split:
            prefix = split_name(home.name).rpartition("_")[0]
            home = path.parent / prefix if not role_of(split_name(home.name)) else path.parent
        homes.append(home.resolve())
        splits.append(split)
    names: dict[Path, str] = {}
    for home in dict.fromkeys(homes):
        words = [split_name(part) for part in home.parts[::-1]]
        first, *others = [w for w in words if w and w not in _COMMON_NAMES] or ["corpus"]
        longer = [f"{other}_{first}" for other in others[:1] if not other.isdecimal()]
        options = (first, *longer, *(f"{first}_{n}" for n in range(2, len(paths) + 2)))
        names[home] = next(name for name in options if name not in names.values())
    return [(names[home], split) for home, split in zip(homes, splits, strict=True)]
