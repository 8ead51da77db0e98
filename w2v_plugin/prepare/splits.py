"""Names a source's splits, and holds out validation clips where it has none."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Clip, Findings, first_few
from w2v_plugin.prepare.options import SplitOptions

_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "development"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_FILLER = ("manifest", "metadata", "data", "set", "split")
VALID_SHARE = 0.1
# Validation runs many times in a training, and more clips than this add nothing to its score.
MAX_VALID_CLIPS = 3000


def split_name(written: str) -> str:
    """A name fit for a file and for Hydra: `Dev` is `valid`, `dev-other` is `dev_other`."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", written).lower())
    name = "_".join([word for word in words if word not in _FILLER] or words)
    return _ROLES.get(name, name)


def split_of_folder(name: str) -> str:
    """The split that a folder's name stands for, or "" if it is some other name."""
    return split_name(name) if _role(split_name(name)) else ""


def split_of_table(stem: str) -> str:
    """As for folders, but the corpus's name may come first, as in `an4_train`."""
    return split_of_folder(stem) or _ROLES.get(split_name(stem).rpartition("_")[2], "")


def _role(name: str) -> str:
    first_word = re.split(r"[\d_]", name, maxsplit=1)[0]
    return _ROLES.get(first_word, "")


def make_splits(
    clips: Sequence[Clip], options: SplitOptions, findings: Findings
) -> dict[str, list[Clip]]:
    """The source's splits, and `train` and `valid` wherever they can be had."""
    splits: dict[str, list[Clip]] = {}
    for clip in clips:
        splits.setdefault(clip.split or "train", []).append(clip)
    unnamed = [clip.where for clip in clips if not clip.split]
    if 0 < len(unnamed) < len(clips):
        findings.notes.append(f"In no split of the source, so put in train: {first_few(unnamed)}")

    # Subsets such as train_clean_100 keep their names, and every recipe still finds its splits.
    for role in ("train", "valid"):
        parts = [name for name in splits if _role(name) == role]
        if parts and role not in parts:
            splits[role] = [clip for name in parts for clip in splits[name]]
            findings.notes.append(f"`{role}` holds the clips of {' and '.join(parts)}.")

    if "train" in splits and "valid" not in splits:
        splits["train"], splits["valid"] = _hold_out(splits["train"], options, findings)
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
    order = sorted(splits, key=lambda name: (name != "train", name != "valid", name))
    return {name: splits[name] for name in order if splits[name]}


def _hold_out(
    clips: list[Clip], options: SplitOptions, findings: Findings
) -> tuple[list[Clip], list[Clip]]:
    if options.valid_share == 0:
        return clips, []
    if options.valid_share is None:
        wanted = min(VALID_SHARE * len(clips), MAX_VALID_CLIPS)
    else:
        wanted = options.valid_share * len(clips)

    keys: dict[str, Callable[[Clip], str]] = {
        "speaker": lambda clip: clip.speaker or f"\n{clip.text}",
        "sentence": lambda clip: clip.text,
        "clip": lambda clip: f"{clip.audio}{clip.span}",
    }
    if options.ignore_speakers or len({clip.speaker for clip in clips} - {""}) < 2:
        del keys["speaker"]
    for unit, key in keys.items():
        sizes = Counter(map(key, clips))
        if len(sizes) > 1:
            seed = options.seed or 0
            held = _choose_groups(sizes, wanted, seed)
            valid = [clip for clip in clips if key(clip) in held]
            note = f"Held out {len(valid) / len(clips):.0%} as valid, by {unit}, with seed {seed}."
            if unit == "speaker" and len(valid) > 2 * max(wanted, 1):
                note += " Every speaker has many clips; --ignore-speakers holds out fewer."
            findings.notes.append(note)
            return [clip for clip in clips if key(clip) not in held], valid
    raise InputError("one clip cannot make two splits. Add clips, or use --valid-share 0.")


def _choose_groups(sizes: Counter[str], wanted: float, seed: int) -> set[str]:
    """Some groups, never all, whose sizes add up to about `wanted`."""
    # A hash, unlike a shuffle, depends on neither the order of the rows nor Python's version.
    order = sorted(
        sizes, key=lambda key: hashlib.sha256(f"{seed} {key}".encode(errors="replace")).digest()
    )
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
