"""Reads ELAN's annotation format, EAF, and keeps where each element stands in the file.

pympi-ling names no line in an error, refuses sound files that lack an optional attribute, and drops
what it does not know when it saves.
"""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.cues import Cue, Tier
from w2v_plugin.prepare.verbatim import Verbatim

_MEND = "Mend it, or save the file again from ELAN."
_UNALIGNED = -1.0
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mpg", ".mpeg", ".avi", ".mkv", ".mts", ".wmv")
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
_UNMARKED = {b"<\0": "utf-16-le", b"\0<": "utf-16-be"}


class Link(NamedTuple):
    """A media file. The annotations' clock starts `origin` seconds into it."""

    url: str
    origin: float
    is_video: bool
    extracted_from: str
    paths: tuple[str, ...]  # where the file says that it is: from its own folder, or absolute


class Node(Element):
    """An element with its line, and the places in the file's text of its start and end tags."""

    line: int
    start: int
    close: int  # meaningless for `<EMPTY/>`


class ElanFile:
    """An EAF file's tiers, with times on the annotations' own clock, and its linked media."""

    start = 0.0  # of that clock

    def __init__(self, content: bytes, path: Path) -> None:
        self.path = path
        self.source = Verbatim(content, path, _encoding_of(content, path), _MEND)
        self.root = root = _parse_xml(self.source.text, path)
        if root.tag != "ANNOTATION_DOCUMENT":
            raise self.error(root, "this is not an ELAN file")
        links = map(self._link, root.iterfind("HEADER/MEDIA_DESCRIPTOR"))
        self.links = [link for link in links if link.url]
        self._slots = {
            slot.get("TIME_SLOT_ID"): self._seconds(slot, "TIME_VALUE", _UNALIGNED)
            for slot in root.iter("TIME_SLOT")
        }
        self._by_id = {x.get("ANNOTATION_ID"): x for x in root.iterfind("TIER/ANNOTATION/*")}
        self._types = {x.get("LINGUISTIC_TYPE_ID"): x.attrib for x in root.iter("LINGUISTIC_TYPE")}
        self.elements = {self._tier(element): element for element in root.iter("TIER")}
        self.tiers = list(self.elements)
        for tier in sorted(self.tiers, key=lambda tier: len(self.lineage(tier))):
            if tier.is_associated and (parents := self.lineage(tier)[1:]):
                self._inherit(tier, parents[0])

    def part(self, tag: str) -> Element:
        """Returns one of the elements that every ELAN file has."""
        if (element := self.root.find(tag)) is None:
            raise self.error(self.root, f"the file has no {tag}")
        return element

    def lineage(self, tier: Tier) -> list[Tier]:
        """Returns the tier and those that it takes its times from, up to the one that has them."""
        lineage = [tier]
        while lineage[-1].is_associated:
            parent = next((x for x in self.tiers if x.name == lineage[-1].parent), None)
            if parent is None or parent in lineage:
                raise self.error(self.elements[lineage[-1]], "the tier's parent is missing")
            lineage.append(parent)
        return lineage

    def _inherit(self, tier: Tier, parent: Tier) -> None:
        """Gives an associated tier a gap for each of its parent's segments that it lacks."""
        tier.is_untimed = parent.is_untimed
        taken = {x.get("ANNOTATION_REF") for x in self.elements[tier].iterfind("ANNOTATION/*")}
        free = [cue for cue in parent.cues if cue.key not in taken] + parent.gaps
        tier.gaps = [Cue(cue.start, cue.end, "", cue.line, key=cue.key) for cue in free]

    def _link(self, descriptor: Element) -> Link:
        url, kind = descriptor.get("MEDIA_URL", ""), descriptor.get("MIME_TYPE", "")
        relative = descriptor.get("RELATIVE_MEDIA_URL", "")
        urls = relative or url, descriptor.get("EXTRACTED_FROM", "")
        file, original = (unquote(x).replace("\\", "/") for x in urls)
        # The name decides where the MIME type says neither audio nor video.
        is_film = url.lower().endswith(_VIDEO_SUFFIXES) and not kind.startswith("audio")
        origin = self._seconds(descriptor, "TIME_ORIGIN", 0)
        # ELAN writes a path as it is, and other programs escape it.
        plain = relative_path(relative), url.removeprefix("file://")
        paths = tuple(form for path in plain if path for form in (path, unquote(path)))
        return Link(file, origin, kind.startswith("video") or is_film, original, paths)

    def _tier(self, element: Element) -> Tier:
        name, participant = element.get("TIER_ID", ""), element.get("PARTICIPANT", "").strip()
        tier = Tier(name, [], participant, element.get("LINGUISTIC_TYPE_REF", ""))
        kind = self._types.get(tier.kind, {})
        tier.parent = element.get("PARENT_REF", "")
        tier.is_associated = bool(tier.parent) and kind.get("CONSTRAINTS") == "Symbolic_Association"
        tier.is_untimed = kind.get("CONSTRAINTS") == "Symbolic_Subdivision"
        tier.has_vocabulary = bool(kind.get("CONTROLLED_VOCABULARY_REF"))
        for annotation in _in_order(element.findall("ANNOTATION/*")):
            start, end = self._times(annotation)
            text = annotation.findtext("ANNOTATION_VALUE", "")
            # Words that divide their parent without times of their own make one cue.
            if tier.cues and (start == _UNALIGNED or annotation.get("PREVIOUS_ANNOTATION")):
                tier.cues[-1].text += f" {text}"
                tier.cues[-1].end, tier.is_untimed = end, True
            else:
                key = annotation.get("ANNOTATION_ID", "")
                tier.cues.append(Cue(start, end, text, as_node(annotation).line, key=key))
        return tier

    def _times(self, annotation: Element) -> list[float]:
        for _ in range(len(self.root)):  # no chain is longer than the number of tiers
            if annotation.tag != "REF_ANNOTATION":
                names = [annotation.get(f"TIME_SLOT_REF{n}") for n in (1, 2)]
                if not all(name in self._slots for name in names):
                    cause = "the annotation refers to a time slot that is missing"
                    raise self.error(annotation, cause)
                return [self._slots[name] for name in names]
            if (parent := self._by_id.get(annotation.get("ANNOTATION_REF"))) is None:
                break
            annotation = parent
        raise self.error(annotation, "the annotation refers to one that is missing")

    def _seconds(self, element: Element, name: str, default: float) -> float:
        try:
            milliseconds = float(element.get(name, default))
        except ValueError:
            raise self.error(element, f"{element.get(name)!r} is not a time") from None
        return _UNALIGNED if milliseconds == _UNALIGNED else milliseconds / 1000

    def error(self, element: Element, cause: str) -> InputError:
        return InputError(f"{self.path}:{as_node(element).line}: {cause}. {_MEND}")


def read_elan(path: Path) -> ElanFile:
    return ElanFile(path.read_bytes(), path)


def as_node(element: Element) -> Node:
    """Returns an element of an `ElanFile` as what it is, for the type checker."""
    assert isinstance(element, Node)
    return element


def relative_path(url: str) -> str:
    """Returns a relative link as a path. Some releases of ELAN start it with `file:/`."""
    return url.removeprefix("file:/").replace("\\", "/")


def _in_order(annotations: list[Element]) -> list[Element]:
    following = {one.get("PREVIOUS_ANNOTATION"): one for one in annotations}
    ordered = []
    for annotation in (one for one in annotations if not one.get("PREVIOUS_ANNOTATION")):
        link: Element | None = annotation
        while link is not None:
            ordered.append(link)
            link = following.pop(link.get("ANNOTATION_ID", ""), None)
    return ordered if len(ordered) == len(annotations) else annotations


def _encoding_of(content: bytes, path: Path) -> str | None:
    """Returns the encoding that XML without a byte order mark states."""
    if not (declared := _DECLARED.match(content)):
        return _UNMARKED.get(content[:2])
    try:
        "a".encode(name := declared[1].decode())
    except (LookupError, ValueError):
        raise InputError(f"{path}:1: {declared[1].decode()} is no encoding. {_MEND}") from None
    return codecs.lookup(name).name


def _parse_xml(text: str, path: Path) -> Node:
    builder, parser = TreeBuilder(element_factory=Node), expat.ParserCreate("utf-8")
    content = text.lstrip("\ufeff \r\n").encode()
    counted, place = 0, len(text) - len(content.decode())

    def here() -> int:
        """Returns the parser's place in characters. It counts bytes."""
        nonlocal counted, place
        place += len(content[counted : parser.CurrentByteIndex].decode())
        counted = parser.CurrentByteIndex
        return place

    def start(tag: str, attributes: dict[str, str]) -> None:
        node = as_node(builder.start(tag, attributes))
        node.line, node.start = parser.CurrentLineNumber, here()

    def end(tag: str) -> None:
        as_node(builder.end(tag)).close = here()

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        line, cause = parser.CurrentLineNumber, str(error).partition(": line")[0]
        raise InputError(f"{path}:{line}: the XML is damaged ({cause}). {_MEND}") from None
    return as_node(builder.close())
