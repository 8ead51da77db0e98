"""Writes an ELAN file: a new one, or a copy whose other text stays as it was.

The added tiers depend on no other, so that ELAN lets an utterance's boundaries move freely.
"""

from __future__ import annotations

import mimetypes
import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import accumulate, pairwise
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape, quoteattr

from w2v_plugin.decode.drafts import TierEdit, as_label
from w2v_plugin.prepare.cues import Cue, Tier
from w2v_plugin.prepare.elan import ElanFile, as_node, relative_path
from w2v_plugin.prepare.verbatim import Splice

_EMPTY = """<?xml version="1.0" encoding="UTF-8"?>
<ANNOTATION_DOCUMENT AUTHOR="" DATE="{}" FORMAT="3.0" VERSION="3.0"
    xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
    xsi:noNamespaceSchemaLocation="http://www.mpi.nl/tools/elan/EAFv3.0.xsd">
    <HEADER MEDIA_FILE="" TIME_UNITS="milliseconds"/>
    <TIME_ORDER/>
</ANNOTATION_DOCUMENT>
"""
_TAG = re.compile(r"""<(?:[^>"']|"[^"]*"|'[^']*')*>""")
_ATTRIBUTE = re.compile(r"""([\w:.-]+)\s*=\s*("[^"]*"|'[^']*')""")
_LAST_ID = "lastUsedAnnotationId"
POINT_SECONDS = 0.02  # ELAN has no points, so a moment lasts one frame


def new_elan(edits: Sequence[TierEdit], recording: str, folder: Path) -> bytes:
    """Returns an EAF 3.0 file, which is to lie in `folder`."""
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    empty = ElanFile(_EMPTY.format(now).encode(), folder / "new.eaf")
    return edited_elan(empty, edits, [os.path.abspath(recording)], folder)


def edited_elan(
    file: ElanFile, edits: Sequence[TierEdit], recordings: Sequence[str], folder: Path
) -> bytes:
    """Returns the file with the edits, and with links that lead from `folder` to its recordings."""
    editor = _ElanEditor(file)
    editor.link(recordings, folder)
    for edit in edits:
        editor.apply(edit)
    return editor.finish().encode(file.source.encoding, "xmlcharrefreplace")


class _ElanEditor:
    """Collects the changes to a file's text. New elements go where the schema wants them."""

    def __init__(self, file: ElanFile) -> None:
        self._file, self._text, root = file, file.source.text, file.root
        self._header, self._order = file.part("HEADER"), file.part("TIME_ORDER")
        self._annotations = {
            wrapper[0].get("ANNOTATION_ID"): (tier, wrapper)
            for tier, element in file.elements.items()
            for wrapper in element.iterfind("ANNOTATION")
            if len(wrapper)
        }
        self._counter = root.find(f"HEADER/PROPERTY[@NAME='{_LAST_ID}']")
        ids = " ".join(x for one in root.iter() for name, x in one.items() if name.endswith("_ID"))
        ids += "" if self._counter is None else f" a{(self._counter.text or '').strip()}"
        self._last = {
            prefix: max(map(int, re.findall(rf"\b{prefix}([0-9]{{1,18}})\b", ids)), default=0)
            for prefix in ("a", "ts")
        }
        self._first_annotation = self._last["a"] + 1
        self._splices: list[Splice] = []
        self._appended: defaultdict[Element, list[str]] = defaultdict(list)
        self._slots: list[tuple[int, str]] = []
        self._new_tiers: dict[Tier, Element] = {}
        self._children: dict[tuple[Tier, str], str] = {}  # new annotations, by tier and parent

    def link(self, recordings: Sequence[str], folder: Path) -> None:
        """Links the first recording if none is, and makes relative links start at `folder`."""
        home = self._file.path.parent
        if not self._file.links:
            kind = mimetypes.guess_type(recordings[0])[0] or "unknown"
            descriptor = _tag(
                "MEDIA_DESCRIPTOR",
                MEDIA_URL=as_label(f"file://{recordings[0]}"),  # ELAN does not read %20
                MIME_TYPE="audio/x-wav" if kind.endswith("wav") else kind,
                RELATIVE_MEDIA_URL=_relative_url(recordings[0], folder),
            )
            self._insert(self._header, next(iter(self._header), None), _line(2, f"{descriptor}/>"))
        if os.path.realpath(home) == os.path.realpath(folder):
            return
        for tag, name in (
            ("MEDIA_DESCRIPTOR", "MEDIA_URL"),
            ("LINKED_FILE_DESCRIPTOR", "LINK_URL"),
        ):
            for one in self._header.iterfind(tag):
                relative = relative_path(one.get(f"RELATIVE_{name}", ""))
                url = relative or one.get(name, "").replace("\\", "/")
                names = {form.rpartition("/")[2] for form in (url, unquote(url))}
                # A recording may have been found by its name, where the link had gone stale.
                places = [str(home / relative)] if relative else []
                places += [x for x in recordings if os.path.basename(x) in names]
                if place := next(filter(os.path.exists, places), places[0] if places else ""):
                    self._set_attribute(one, f"RELATIVE_{name}", _relative_url(place, folder))

    def apply(self, edit: TierEdit) -> None:
        tier = edit.tier
        if tier not in self._file.elements:
            self._new_tiers[tier] = Element("TIER")
        for cue in edit.removed:
            wrapper = self._annotations[cue.key][1]
            self._splices.append(Splice(self._before(wrapper), self._after(wrapper), ""))
        lineage = self._file.lineage(tier)[::-1]
        for cue in edit.filled:
            owner, wrapper = self._annotations[cue.key]
            if owner is not tier:
                self._associate(cue.key, lineage[lineage.index(owner) + 1 :], cue.text)
            elif (value := wrapper[0].find("ANNOTATION_VALUE")) is not None:
                self._set_text(value, escape(cue.text))
            else:
                self._appended[wrapper[0]].append(_value(cue.text))
        root, *associated = lineage
        others = sorted(root.cues, key=lambda cue: cue.start)
        for cue in _with_lengths(edit.added) if edit.has_points else edit.added:
            slots = {f"TIME_SLOT_REF{n}": self._slot(x) for n, x in ((1, cue.start), (2, cue.end))}
            key, text = self._new_id("a"), "" if associated else cue.text
            xml = _annotation("ALIGNABLE_ANNOTATION", text, ANNOTATION_ID=key, **slots)
            place = bisect_right(others, cue.start, key=lambda other: other.start)
            later = self._annotations[others[place].key][1] if place < len(others) else None
            self._insert(self._element(root), later, xml)
            self._associate(key, associated, cue.text)

    def finish(self) -> str:
        """Returns the file's text with all the changes."""
        self._write_slots()
        self._write_tiers()
        if (last := self._last["a"]) >= self._first_annotation:
            if self._counter is None:
                xml = f"{_tag('PROPERTY', NAME=_LAST_ID)}>{last}</PROPERTY>"
                self._appended[self._header].append(_line(2, xml))
            else:
                self._set_text(self._counter, str(last))
        for element, parts in self._appended.items():
            if self._is_empty(element):
                self._set_text(element, "".join(parts) + _line(1, ""))
            else:
                place = self._without_space(as_node(element).close)
                self._splices.append(Splice(place, place, "".join(parts)))
        return self._file.source.spliced(self._splices)

    def _associate(self, parent: str, tiers: Sequence[Tier], text: str) -> None:
        """Adds an annotation on each tier, under the one before. The last has the text."""
        for tier in tiers:
            if (tier, parent) not in self._children:
                key = self._children[tier, parent] = self._new_id("a")
                value = text if tier is tiers[-1] else ""
                xml = _annotation("REF_ANNOTATION", value, ANNOTATION_ID=key, ANNOTATION_REF=parent)
                self._appended[self._element(tier)].append(xml)
            parent = self._children[tier, parent]

    def _write_slots(self) -> None:
        """Puts the new time slots among the others in order of time, as ELAN writes them."""
        slots = self._order.findall("TIME_SLOT")
        reached = list(accumulate((float(slot.get("TIME_VALUE", 0)) for slot in slots), max))
        for time, key in sorted(self._slots, key=lambda slot: slot[0]):
            place = bisect_right(reached, time)
            xml = _line(2, _tag("TIME_SLOT", TIME_SLOT_ID=key, TIME_VALUE=str(time)) + "/>")
            self._insert(self._order, slots[place] if place < len(slots) else None, xml)

    def _write_tiers(self) -> None:
        """Adds the new tiers, and a linguistic type that can be aligned for each kind of them."""
        root = self._file.root
        types = {x.get("LINGUISTIC_TYPE_ID"): x for x in root.iterfind("LINGUISTIC_TYPE")}
        last_tier = [self._order, *root.findall("TIER")][-1]
        tiers, new_types = [], {}
        for tier, element in self._new_tiers.items():
            kind = tier.kind
            while kind in types and not _is_plain_type(types[kind]):
                kind += "+"
            if kind not in types:
                settings = {"LINGUISTIC_TYPE_ID": kind, "TIME_ALIGNABLE": "true"}
                new_types[kind] = _tag("LINGUISTIC_TYPE", GRAPHIC_REFERENCES="false", **settings)
            speaker = {"PARTICIPANT": tier.participant} if tier.participant else {}
            head = _tag("TIER", LINGUISTIC_TYPE_REF=kind, **speaker, TIER_ID=tier.name)
            tiers += [_line(1, f"{head}>"), *self._appended.pop(element, []), _line(1, "</TIER>")]
        for element, xml in (
            (last_tier, "".join(tiers)),
            (
                [last_tier, *types.values()][-1],
                "".join(_line(1, f"{x}/>") for x in new_types.values()),
            ),
        ):
            self._splices.append(Splice(self._after(element), self._after(element), xml))

    def _element(self, tier: Tier) -> Element:
        return self._new_tiers[tier] if tier in self._new_tiers else self._file.elements[tier]

    def _new_id(self, prefix: str) -> str:
        self._last[prefix] += 1
        return f"{prefix}{self._last[prefix]}"

    def _slot(self, seconds: float) -> str:
        self._slots.append((round(1000 * seconds), key := self._new_id("ts")))
        return key

    def _insert(self, parent: Element, later: Element | None, xml: str) -> None:
        """Adds a child before the `later` one, or else as the last."""
        if later is None:
            self._appended[parent].append(xml)
        else:
            self._splices.append(Splice(self._before(later), self._before(later), xml))

    def _set_text(self, element: Element, xml: str) -> None:
        end = self._tag_end(as_node(element).start)
        if self._is_empty(element):
            self._splices.append(Splice(end - 2, end, f">{xml}</{element.tag}>"))
        else:
            self._splices.append(Splice(end, as_node(element).close, xml))

    def _set_attribute(self, element: Element, name: str, value: str) -> None:
        start = as_node(element).start
        attributes = list(_ATTRIBUTE.finditer(self._text, start, self._tag_end(start)))
        if found := next((match for match in attributes if match[1] == name), None):
            self._splices.append(Splice(*found.span(2), quoteattr(value)))
        else:
            place = attributes[-1].end()
            self._splices.append(Splice(place, place, f" {name}={quoteattr(value)}"))

    def _tag_end(self, start: int) -> int:
        match = _TAG.match(self._text, start)
        if not match:
            raise self._file.error(self._file.root, "it takes elements from entities")
        return match.end()

    def _is_empty(self, element: Element) -> bool:
        return self._text.endswith("/>", 0, self._tag_end(as_node(element).start))

    def _before(self, element: Element) -> int:
        return self._without_space(as_node(element).start)

    def _after(self, element: Element) -> int:
        node = as_node(element)
        return self._tag_end(node.start if self._is_empty(element) else node.close)

    def _without_space(self, place: int) -> int:
        """Returns the place before the white space that ends at this one."""
        while self._text[place - 1] in " \t\r\n":
            place -= 1
        return place


def _is_plain_type(kind: Element) -> bool:
    """Returns whether a linguistic type allows a tier without a parent, and any text on it."""
    is_bound = kind.get("CONSTRAINTS") or kind.get("CONTROLLED_VOCABULARY_REF")
    return not is_bound and kind.get("TIME_ALIGNABLE") != "false"


def _with_lengths(points: Sequence[Cue]) -> list[Cue]:
    times = pairwise([*(point.start for point in points), float("inf")])
    return [
        Cue(start, min(start + POINT_SECONDS, following), point.text)
        for point, (start, following) in zip(points, times, strict=True)
    ]


def _relative_url(path: str, folder: Path) -> str:
    """Returns the way from the folder to a file. `..` leaves the folder that a link stands for."""
    place = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    relative = os.path.relpath(place, os.path.realpath(folder))
    return as_label(relative if relative.startswith("../") else f"./{relative}")


def _annotation(tag: str, text: str, **attributes: str) -> str:
    lines = (2, "<ANNOTATION>"), (3, f"{_tag(tag, **attributes)}>"), (4, _value(text))
    return "".join(_line(*line) for line in (*lines, (3, f"</{tag}>"), (2, "</ANNOTATION>")))


def _value(text: str) -> str:
    return f"<ANNOTATION_VALUE>{escape(text)}</ANNOTATION_VALUE>"


def _tag(name: str, **attributes: str) -> str:
    """Returns a start tag without its closing bracket."""
    return f"<{name}" + "".join(f" {key}={quoteattr(x)}" for key, x in attributes.items())


def _line(depth: int, xml: str) -> str:
    return f"\n{'    ' * depth}{xml}"
