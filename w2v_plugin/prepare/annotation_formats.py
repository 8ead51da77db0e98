"""Reads SubRip, WebVTT, TextGrid, ELAN and STM files into tiers of timed cues.

The libraries for these name no line in an error. Besides, pysubs2 takes damaged times for text,
praatio reads a file that is cut short without a word, and pympi-ling refuses sound files that lack
an optional attribute.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.cleaning import without_html

SUBTITLE_SUFFIXES = (".srt", ".vtt")
ANNOTATION_SUFFIXES = (*SUBTITLE_SUFFIXES, ".textgrid", ".eaf", ".stm")
# Names that say what a tier holds, and not who speaks.
_GENERIC = re.compile(
    r"(text|tx|ref|words?|phones?|sentences?|utt(erance)?s?|phrases?|segments?|speech|default|tier"
    r"|trans([ck]ri[^\W\d_]{0,8})?|ort(ho(graph(y|ic))?)?|ipus?|silences|annotations?|labels?|main"
    r"|satz|frase|texte|texto|testo|mary|[\W\d_])*",
    re.IGNORECASE,
)
# `tx@Ana` in ELAN, and `Ana - words` from the Montreal Forced Aligner.
_NAMED = re.compile(r".*@(.+)|(.+) - [^-]+")


@dataclass
class Cue:
    start: float
    end: float
    text: str
    line: int
    speaker: str = ""
    removed: list[str] = field(default_factory=list)  # taken out of the text as markup


@dataclass
class Tier:
    name: str
    cues: list[Cue] = field(default_factory=list)
    participant: str = ""
    kind: str = ""  # ELAN's linguistic type
    channel: str = ""  # in an STM file, whose tiers are the channels of its recordings

    def speaker(self) -> str:
        if self.participant:
            return self.participant
        if match := _NAMED.fullmatch(self.name):
            return match[1] or match[2]
        return "" if _GENERIC.fullmatch(self.name) else self.name


def read_tiers(path: Path, text_of: Callable[[Path], str]) -> list[Tier]:
    """Reads a file in the format that its name ends in. `text_of` reads it as text."""
    suffix = path.suffix.lower()
    if suffix in SUBTITLE_SUFFIXES:
        return [Tier("", read_subtitles(text_of(path), path))]
    if suffix == ".stm":
        return read_stm(text_of(path), path)
    if suffix == ".eaf":
        return read_elan(path)[0]
    if path.read_bytes().startswith(b"ooBinaryFile"):
        raise InputError(f"{path}:1: this TextGrid is binary. In Praat, save it as a text file.")
    return read_textgrid(text_of(path), path)


_STAMP = r"(?:(\d+):)?([0-5]?\d):([0-5]?\d)(?:[.,:](\d{1,3}))?"
_TIMING = re.compile(rf"{_STAMP}\s*-{{1,2}}>\s*{_STAMP}(\s.*)?")
_LIKE_TIMING = re.compile(r".*-->|\d+:\d+(:\d+)?[.,]\d{3}|\d\d:\d\d:[\d\W]*$")
_NO_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)\b")
_VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s+([^>]*)>")
# What WebVTT adds to HTML's tags: voices, classes, languages and times.
_TAG = re.compile(r"</?[A-Za-z][^<>]*>|<\d[\d:.]*>")
_SIGNS = re.compile(r"[♪♫♬]|>>+|^[-\s]*#(?!\d)|#\s*$", re.MULTILINE)
# `ANA: `, `[Ana]: `, `>> ANA: ` and `Ana (on the radio): `.
_LABEL = re.compile(
    r"^[-\s>]*(?:\[([^\]\n]+)\]|([^\W\d][\w.,'’ -]{0,30}?))(?: ?[(\[][^)\]\n]*[)\]])?:(?:\s+|$)",
    re.MULTILINE,
)
# Parentheses hold speech too, so only these count as sounds.
_SOUND = re.compile(
    r"^[-\s]*\([^()]*\)|\([^()]*\b(applau|chuckl|cheer|clears|cough|cries|crying|gasp|groan|grunt"
    r"|inaudible|indistinct|laugh|music|scoff|scream|shout|sigh|sniff|sob|whisper)[^()]*\)",
    re.IGNORECASE | re.MULTILINE,
)


def read_subtitles(text: str, path: Path) -> list[Cue]:
    """Reads SubRip or WebVTT, less what is not spoken: tags, sounds, names and repeated lines."""
    from pysubs2 import SSAEvent

    cues = list(_subtitle_cues(text, path))
    for cue in cues:
        voices = {without_html(name.strip()) for name in _VOICE.findall(cue.text)}
        cue.speaker = " + ".join(sorted(voices))
        # It knows the {\an8} codes and the escapes that SubRip files have from SubStation.
        cue.text = SSAEvent(text=_TAG.sub("", without_html(cue.text))).plaintext
    cues = _drop_repeated_lines(cues)
    _take_speakers(cues)
    for cue in cues:
        cue.removed += (match[0].strip("-\n ") for match in _SOUND.finditer(cue.text))
        cue.text = _SIGNS.sub(" ", _SOUND.sub(" ", cue.text))
    return cues


def _subtitle_cues(text: str, path: Path) -> Iterator[Cue]:
    lines = [line.strip() for line in text.split("\n")] + [""]
    is_vtt = text.lstrip().startswith("WEBVTT") or path.suffix.lower() == ".vtt"
    cue, in_comment = None, False
    for index, line in enumerate(lines[:-1]):
        where, starts_block = f"{path}:{index + 1}", index == 0 or not lines[index - 1]
        if match := _TIMING.fullmatch(line):
            if cue:
                yield cue
            start = _stamp_seconds(*match.group(1, 2, 3, 4))
            end = _stamp_seconds(*match.group(5, 6, 7, 8))
            cue, in_comment = Cue(start, end, "", index + 1), False
        elif not line:
            in_comment = False
        elif in_comment or (is_vtt and starts_block and _NO_CUE.match(line)):
            in_comment = True
        elif _LIKE_TIMING.match(line):
            raise InputError(
                f"{where}: cannot read the times in {line[:60]!r}. "
                "Write them as in 00:01:02,500 --> 00:01:04,000."
            )
        elif (line.isdecimal() or (is_vtt and starts_block)) and _is_before_times(lines, index):
            pass  # the cue's number or name
        elif cue is None or (starts_block and cue.text and _is_lost_cue(lines, index, cue)):
            raise InputError(f"{where}: this cue has no times. Add them, or remove the cue.")
        else:
            cue.text += f"{line}\n"
    if cue:
        yield cue


def _is_lost_cue(lines: list[str], index: int, before: Cue) -> bool:
    """Returns whether this block is a cue without times, and no second paragraph of `before`."""
    if lines[index].isdecimal():
        return True
    if not lines[before.line]:  # an empty line after every line
        return False
    following = (n for n in range(index, len(lines)) if _TIMING.fullmatch(lines[n]))
    number, next_number = lines[before.line - 2], lines[next(following, 0) - 1]
    return not (number.isdecimal() and next_number == str(int(number[:9]) + 1))


def _is_before_times(lines: list[str], index: int) -> bool:
    # Some editors leave an empty line after every line.
    is_number = lines[index].isdecimal() and (index == 0 or not lines[index - 1])
    follows_times = any(map(_TIMING.fullmatch, lines[max(index - 2, 0) : index]))
    ahead = lines[index + 1 : index + (3 if is_number and not follows_times else 2)]
    return _LIKE_TIMING.match(next(filter(None, ahead), "")) is not None


def _stamp_seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return 3600 * int(hours or 0) + 60 * int(minutes) + float(f"{seconds}.{fraction or 0}")


def _drop_repeated_lines(cues: list[Cue]) -> list[Cue]:
    """Removes the lines that automatic and live captions show again above the next one."""
    lines = [[line.strip() for line in cue.text.splitlines() if line.strip()] for cue in cues]
    repeats = [
        next((n for n in range(len(shown), 0, -1) if shown[:n] == before[-n:]), 0)
        for before, shown in pairwise([[], *lines])
    ]
    # People repeat themselves too, but not in most cues and not above new words.
    rolls = any(0 < n < len(shown) for n, shown in zip(repeats, lines, strict=True))
    if not rolls or 2 * sum(map(bool, repeats)) <= len(cues):
        return cues
    for cue, shown, repeated in zip(cues, lines, repeats, strict=True):
        cue.text = "\n".join(shown[repeated:])
    cues[0].removed.append("lines that repeat the cue before")
    return [cue for cue, repeated in zip(cues, repeats, strict=True) if cue.text or not repeated]


def _take_speakers(cues: list[Cue]) -> None:
    """Takes speakers' names out of the text. One holds until the next, as subtitles have it."""
    names, speaker = _speaker_labels(cues), ""
    for cue in cues:
        found = [m for m in _LABEL.finditer(cue.text) if m[1] or m[2] in names]
        voices = [(match[1] or match[2]).strip() for match in found]
        cue.removed += (match[0].strip("->\n ") for match in found)
        for match in reversed(found):
            cue.text = cue.text[: match.start()] + cue.text[match.end() :]
        cue.speaker = cue.speaker or " + ".join(sorted(set(voices))) or speaker
        speaker = voices[-1] if voices else speaker


def _speaker_labels(cues: list[Cue]) -> set[str]:
    """Returns the words before colons that the file shows to be names. Speech has colons too."""
    labels = Counter(m[2] for cue in cues for m in _LABEL.finditer(cue.text) if m[2])
    if labels.total() > max(2, 0.7 * len(cues)):  # as in a meeting's captions
        return set(labels)
    is_shouted = not any(map(str.islower, "".join(cue.text for cue in cues)))
    short = {label for label in labels if len(label.split()) <= 3} - {"OK", "I"}
    capitals = {
        label
        for label in short
        if label.isupper() and (not is_shouted or " " not in label or labels[label] > 1)
    }
    recurring = {label for label in short if label.istitle() and labels[label] > 1}
    return capitals | (recurring if len(recurring) > 1 else set())


# Praat reads free-standing numbers, quoted texts and <flags>. All else is comment, which is
# the only difference between the two forms.
_TOKEN = re.compile(
    r'"(?P<text>[^"]*(?:""[^"]*)*)"(?=\s|$)|(?P<stray>")|![^\n]*|\[\s*\d*\s*\]|<(?P<flag>\w+)>'
    r"|(?<![^\s=])(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)(?!\S)"
)
_MEND_TEXTGRID = "Mend it, or save the file again from Praat as a text file."


def read_textgrid(text: str, path: Path) -> list[Tier]:
    """Reads the interval tiers of Praat's TextGrid, in its long or its short text form."""
    values = _TextGridTokens(text, path)
    if not values.take("text").startswith("ooTextFile") or values.take("text") != "TextGrid":
        raise values.error("this is not a TextGrid")
    values.number(), values.number()
    if values.take("flag") != "exists":
        return []
    tiers = []
    for _ in range(values.count()):
        kind, tier = values.take("text"), Tier(values.take("text"))
        if kind not in ("IntervalTier", "TextTier"):
            raise values.error(f"expected a tier, and found {kind[:40]!r}")
        values.number(), values.number()
        for _ in range(values.count()):
            if kind == "TextTier":  # points, which have no length
                values.number(), values.take("text")
                continue
            start, end, words = values.number(), values.number(), values.take("text")
            if words.strip():  # the others are the pauses
                tier.cues.append(Cue(start, end, words.replace('""', '"'), values.line))
        if kind == "IntervalTier":
            tiers.append(tier)
    values.take(None)
    return tiers


class _TextGridTokens:
    def __init__(self, text: str, path: Path) -> None:
        self._text, self._path = text, path
        self._tokens = (token for token in _TOKEN.finditer(text) if token.lastgroup)
        self._position = 0
        self.line = 1

    def take(self, kind: str | None) -> str:
        """Returns the next value, which must be of this kind. None stands for the file's end."""
        token = next(self._tokens, None)
        position = token.start() if token else len(self._text.rstrip())
        self.line += self._text.count("\n", self._position, position)
        self._position = position
        if token is None:
            if kind is not None:
                raise self.error("the file ends here, before its last interval")
            return ""
        if token.lastgroup == "stray":
            raise self.error("a quotation mark is not closed, or not doubled inside a text")
        if kind is None:
            raise self.error("the file goes on after the intervals that it announces")
        if token.lastgroup != kind:
            raise self.error(f"expected a {kind}, and found {token[0][:40]}")
        return token[kind]

    def number(self) -> float:
        return float(self.take("number"))

    def count(self) -> int:
        if not (number := self.number()).is_integer() or number < 0:
            raise self.error(f"expected a count, and found {number:g}")
        return int(number)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self._path}:{self.line}: {cause}. {_MEND_TEXTGRID}")


_LINE_ATTRIBUTE = " line"  # no attribute of the file can have this name
_MEND_ELAN = "Mend it, or save the file again from ELAN."
_UNALIGNED = -1.0
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mpg", ".mpeg", ".avi", ".mkv", ".mts", ".wmv")


class Link(NamedTuple):
    """A media file. The annotations' clock starts `origin` seconds into it."""

    url: str
    origin: float
    is_video: bool
    extracted_from: str


def read_elan(path: Path) -> tuple[list[Tier], list[Link]]:
    """Reads an EAF file's tiers, with times on the annotations' own clock, and its linked media."""
    root = _parse_xml(path)

    def error(element: Element, cause: str) -> InputError:
        return InputError(f"{path}:{element.get(_LINE_ATTRIBUTE)}: {cause}. {_MEND_ELAN}")

    def milliseconds(element: Element, name: str, default: float) -> float:
        try:
            return float(element.get(name, default))
        except ValueError:
            raise error(element, f"{element.get(name)!r} is not a time") from None

    if root.tag != "ANNOTATION_DOCUMENT":
        raise error(root, "this is not an ELAN file")
    links = []
    for one in root.iterfind("HEADER/MEDIA_DESCRIPTOR"):
        url, kind = one.get("MEDIA_URL", ""), one.get("MIME_TYPE", "")
        urls = one.get("RELATIVE_MEDIA_URL") or url, one.get("EXTRACTED_FROM", "")
        file, original = (unquote(x).replace("\\", "/") for x in urls)
        # The name decides where the MIME type says neither audio nor video.
        is_film = url.lower().endswith(_VIDEO_SUFFIXES) and not kind.startswith("audio")
        origin = milliseconds(one, "TIME_ORIGIN", 0) / 1000
        links.append(Link(file, origin, kind.startswith("video") or is_film, original))
    slots = {
        slot.get("TIME_SLOT_ID"): milliseconds(slot, "TIME_VALUE", _UNALIGNED)
        for slot in root.iter("TIME_SLOT")
    }
    by_id = {one.get("ANNOTATION_ID"): one for one in root.iterfind("TIER/ANNOTATION/*")}

    def times(annotation: Element) -> list[float]:
        for _ in range(len(root)):  # no chain is longer than the number of tiers
            if annotation.tag != "REF_ANNOTATION":
                names = [annotation.get(f"TIME_SLOT_REF{n}") for n in (1, 2)]
                if not all(name in slots for name in names):
                    raise error(annotation, "the annotation refers to a time slot that is missing")
                return [slots[name] for name in names]
            if (parent := by_id.get(annotation.get("ANNOTATION_REF"))) is None:
                break
            annotation = parent
        raise error(annotation, "the annotation refers to one that is missing")

    tiers = []
    for element in root.iter("TIER"):
        name, participant = element.get("TIER_ID", ""), element.get("PARTICIPANT", "").strip()
        tier = Tier(name, [], participant, element.get("LINGUISTIC_TYPE_REF", ""))
        for annotation in _in_order(element.findall("ANNOTATION/*")):
            start, end = (t if t == _UNALIGNED else t / 1000 for t in times(annotation))
            text = annotation.findtext("ANNOTATION_VALUE", "")
            # Words that divide their parent without times of their own make one cue.
            if tier.cues and (start == _UNALIGNED or annotation.get("PREVIOUS_ANNOTATION")):
                tier.cues[-1].text += f" {text}"
                tier.cues[-1].end = end
            else:
                tier.cues.append(Cue(start, end, text, int(annotation.get(_LINE_ATTRIBUTE, 0))))
        tiers.append(tier)
    return tiers, [link for link in links if link.url]


def _in_order(annotations: list[Element]) -> list[Element]:
    following = {one.get("PREVIOUS_ANNOTATION"): one for one in annotations}
    ordered = []
    for annotation in (one for one in annotations if not one.get("PREVIOUS_ANNOTATION")):
        link: Element | None = annotation
        while link is not None:
            ordered.append(link)
            link = following.pop(link.get("ANNOTATION_ID", ""), None)
    return ordered if len(ordered) == len(annotations) else annotations


def _parse_xml(path: Path) -> Element:
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def start(tag: str, attributes: dict[str, str]) -> None:
        builder.start(tag, attributes | {_LINE_ATTRIBUTE: str(parser.CurrentLineNumber)})

    parser.StartElementHandler, parser.EndElementHandler = start, builder.end
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(path.read_bytes().lstrip(b" \r\n"), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        line, cause = parser.CurrentLineNumber, str(error).partition(": line")[0]
        raise InputError(f"{path}:{line}: the XML is damaged ({cause}). {_MEND_ELAN}") from None
    return builder.close()


_STM_TIME = r"(\d+(?:\.\d*)?)"
_STM_LINE = re.compile(
    rf"(\S+)\s+(\S+)\s+(\S+)\s+{_STM_TIME}\s+{_STM_TIME}(?:\s+<\S*,\S*>)?(?:\s+(.*))?"
)
_SIDES = {"a": "1", "b": "2"}
_GAP = "ignore_time_segment_in_scoring"
# `dog(2)` is the word's second pronunciation.
_VARIANT = re.compile(r"(?<=\S)\(\d\)")


def read_stm(text: str, path: Path) -> list[Tier]:
    """Reads NIST's segment time marks: a tier for each channel, named after its recording."""
    tiers: dict[tuple[str, str], Tier] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith(";;"):
            continue
        if not (match := _STM_LINE.fullmatch(line)):
            raise InputError(f"{path}:{number}: write `RECORDING CHANNEL SPEAKER START END words`.")
        recording, channel, speaker, start, end, words = match.groups("")
        tier = tiers.setdefault((recording, channel), Tier(recording, channel=channel))
        if words.lower() != _GAP:
            words = _VARIANT.sub("", words)
            tier.cues.append(Cue(float(start), float(end), words, number, speaker))
    return list(tiers.values())


def are_versions(one: Sequence[Tier], other: Sequence[Tier]) -> bool:
    """Returns whether two STM files cover mostly the same time on some channel of a recording.

    One speaker's few words may all fall within another's turns, so where the speakers differ, most
    of both tiers must be covered.
    """
    for a, b in product(one, other):
        if len({_SIDES.get(side, side) for side in (a.channel.lower(), b.channel.lower())}) == 1:
            seconds = _covered_seconds(a.cues), _covered_seconds(b.cues)
            shared = sum(seconds) - _covered_seconds(a.cues + b.cues)
            is_apart = {cue.speaker for cue in a.cues}.isdisjoint(cue.speaker for cue in b.cues)
            if shared > (max(seconds) if is_apart else min(seconds)) / 2:
                return True
    return False


def _covered_seconds(cues: Sequence[Cue]) -> float:
    """Returns the time that at least one of the cues covers."""
    total = reached = 0.0
    for cue in sorted(cues, key=lambda cue: cue.start):
        total += max(0.0, cue.end - max(cue.start, reached))
        reached = max(reached, cue.end)
    return total
