"""Real speech for the demo: the telephone prompts that Debian and Ubuntu package for Asterisk.

    python examples/prompts.py it FOLDER

The packages are downloaded and unpacked, not installed, so root is not needed.
"""

from __future__ import annotations

import argparse
import gzip
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from w2v_plugin.errors import InputError

Language = Literal["it", "en"]
MAX_SECONDS = 15
VALID_SHARE = 0.12


@dataclass(frozen=True)
class Voice:
    folder: str
    credit: str
    digits: str
    one_letter_words: str


VOICES = {
    "it": Voice(
        "it_IT_m_Carlo",
        "Italian prompts: (c) 2012 Carlo Flora, translated by Silvia Petrin, CC BY 3.0",
        "zero uno due tre quattro cinque sei sette otto nove",
        "aeiouè",
    ),
    "en": Voice(
        "en_US_f_Allison",
        "English prompts: (c) 2003-2010 Allison Smith, CC BY-SA 3.0",
        "zero one two three four five six seven eight nine",
        "ai",
    ),
}

# Some Italian lines lost their accents to a question mark.
_REPAIRS = {"sar?": "sarà", "pu?": "può", "cos?": "così", "pi?": "più", "?": "è", "E'": "È"}
# A second entry that ran into the line. Names have a hyphen, which tells them from prose.
_MERGED_ENTRY = re.compile(r"\s(?=[a-z]+(?:-[a-z]+)+: )")
_REMARK = re.compile(r"\([^)]*\)|\[\W?\]")
_SOUND = re.compile(r"\W*|\[.*\]|<.*>|un suono .*")


def fetch_prompts(language: Language, folder: Path) -> list[tuple[Path, str]]:
    """The prompts whose words are known, as (8 kHz wav, text). Reuses an earlier download."""
    voice = VOICES[language]
    root = Path(folder).resolve() / language
    if not root.is_dir():
        unpack([f"asterisk-core-sounds-{language}{end}" for end in ("", "-wav")], root)
    script = root / f"usr/share/doc/asterisk-core-sounds-{language}/core-sounds-{language}.txt.gz"
    if not script.is_file():
        raise InputError(f"{script} is missing. Delete {root} to download it again.")

    clips = []
    left_out: Counter[str] = Counter()
    for name, texts in read_script(gzip.decompress(script.read_bytes()).decode("utf-8-sig")):
        audio = root / "usr/share/asterisk/sounds" / voice.folder / f"{name}.wav"
        text = spoken_text(texts[0], language)
        if not audio.is_file():
            left_out["no recording"] += 1
        elif len(set(texts)) > 1:
            left_out["two different texts"] += 1
        elif doubt := find_doubt(text, language):
            left_out[doubt] += 1
        else:
            clips.append((audio, text))
    causes = ", ".join(f"{count} with {cause}" for cause, count in left_out.most_common())
    print(voice.credit, file=sys.stderr)
    print(f"{len(clips)} prompts; {left_out.total()} left out: {causes}", file=sys.stderr)
    return clips


def choose_splits(texts: Sequence[str]) -> list[str]:
    """`train` or `valid` for each text, such that no sentence is in both."""
    # Prompts share sentences ("Prego riprovare."), so those that do stay together.
    groups: list[tuple[set[str], list[int]]] = []
    for index, text in enumerate(texts):
        parts = (re.findall(r"\w+", part) for part in re.split(r"[.!?…]", text.lower()))
        sentences, members = {" ".join(words) for words in parts if words}, [index]
        for group in [group for group in groups if group[0] & sentences]:
            groups.remove(group)
            sentences |= group[0]
            members += group[1]
        groups.append((sentences, members))

    held: set[int] = set()
    groups.sort(key=lambda group: hashlib.sha256(min(group[0]).encode()).digest())
    for _, members in groups:
        if len(held) + len(members) <= VALID_SHARE * len(texts):
            held.update(members)
    return ["valid" if index in held else "train" for index in range(len(texts))]


def read_script(script: str) -> list[tuple[str, list[str]]]:
    """Each prompt's name, with every text that the script gives for it."""
    texts: dict[str, list[str]] = {}
    for line in script.splitlines():
        if not line.lstrip().startswith(";"):
            for entry in _MERGED_ENTRY.split(line):
                name, colon, text = entry.partition(":")
                if colon:
                    texts.setdefault(name.strip(), []).append(text.strip())
    return sorted(texts.items())


def spoken_text(written: str, language: Language) -> str:
    """The text without remarks, with its accents mended and the keypad's digits in words."""
    digits = VOICES[language].digits.split()
    text = _REMARK.sub(" ", written.replace("’", "'"))
    text = re.sub(r"(?<![\w.])\d(?!\w|\.\d)", lambda digit: digits[int(digit[0])], text)
    return " ".join(_REPAIRS.get(word, word) for word in text.split())


def find_doubt(text: str, language: Language) -> str | None:
    """Why the text may not be what the recording says, or None if it is."""
    if _SOUND.fullmatch(text):
        return "no speech"
    if "[" in text:
        return "optional words"
    if re.search(r"[\d*#/]|\w\.\w", text):
        return "numbers or symbols"
    letters = set(re.findall(r"(?<![\w'])\w(?![\w'])", text.lower()))
    if letters - set(VOICES[language].one_letter_words) or re.search(r"[A-Z]{2}", text):
        return "spelled letters"
    return None


def unpack(packages: list[str], root: Path) -> None:
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise InputError(
            "The prompts come from Debian or Ubuntu packages, and this system has no apt-get. "
            "Give the demo recordings of your own with --data FOLDER."
        )
    print(f"Downloading {' and '.join(packages)}", file=sys.stderr)
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as name:
        work = Path(name)
        try:
            _run(["apt-get", "download", *packages], work)
        except InputError:
            # Containers ship with empty package lists, and only root may fill the system's.
            for part in ("lists/partial", "cache/archives/partial"):
                (work / part).mkdir(parents=True)
            apt = ["apt-get", f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}/cache"]
            _run([*apt, "update"], work)
            _run([*apt, "download", *packages], work)
        for package in work.glob("*.deb"):
            _run(["dpkg-deb", "-x", package.name, "files"], work)
        # Renamed last, so that an interrupted download is never taken for a whole one.
        (work / "files").rename(root)


def _run(command: list[str], folder: Path) -> None:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise InputError(
            f"`{' '.join(command)}` failed:\n{result.stderr.strip()}\n"
            "Check the network (Ubuntu has these packages in `universe`), "
            "or give the demo recordings of your own with --data FOLDER."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fetch the prompts and print them as a table.")
    parser.add_argument("language", choices=sorted(VOICES))
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    try:
        rows = fetch_prompts(args.language, args.folder)
    except InputError as error:
        sys.exit(str(error))
    print("audio\ttext", *(f"{audio}\t{text}" for audio, text in rows), sep="\n")
