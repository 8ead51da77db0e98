"""Existing ELAN files and TextGrids through `transcribe` and `align`."""

import re
from pathlib import Path

import pympi
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.decode.tiers.support import SPEECH, both, correct, read, speak, texts, write

pytestmark = pytest.mark.filterwarnings("ignore:Parsing unknown version")
SEGMENTS = [(0.4, 1.5, "Mine, é"), (2.8, 4, ""), (5.9, 7, "")]
FILLED = [(0.4, 1.5, "Mine, é"), (2.8, 4, "three hm"), (5.9, 7, "two one")]
TOOLBOX = """<?xml version="1.0" encoding="UTF-8"?>
<!-- é -->
<ANNOTATION_DOCUMENT AUTHOR='me' DATE="2020-01-01T00:00:00Z" FORMAT="2.8" VERSION="2.8"
 xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="x.xsd">
<HEADER><MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/rec.wav" MIME_TYPE="audio/x-wav" TIME_ORIGIN="400"
 RELATIVE_MEDIA_URL="./rec.wav"/><PROPERTY NAME="lastUsedAnnotationId">70</PROPERTY></HEADER>
<TIME_ORDER>{slots}</TIME_ORDER>
<TIER TIER_ID="ref@A" LINGUISTIC_TYPE_REF="ref" PARTICIPANT="A">{refs}</TIER>
<TIER TIER_ID="tx@A" LINGUISTIC_TYPE_REF="s" PARENT_REF="ref@A" PARTICIPANT="A">{texts}</TIER>
<TIER TIER_ID="ft@A" LINGUISTIC_TYPE_REF="s" PARENT_REF="ref@A" PARTICIPANT="A">{notes}</TIER>
<LINGUISTIC_TYPE LINGUISTIC_TYPE_ID="ref" TIME_ALIGNABLE="true"/>
<LINGUISTIC_TYPE LINGUISTIC_TYPE_ID="s" TIME_ALIGNABLE="false" CONSTRAINTS="Symbolic_Association"/>
<LOCALE LANGUAGE_CODE="fr"/><CONSTRAINT STEREOTYPE="Symbolic_Association" DESCRIPTION="a > b"/>
</ANNOTATION_DOCUMENT>
"""


def toolbox(has_segments=True):
    """Of three segments, one has text, one an empty annotation, and one none."""

    def annotation(tag, key, links, value):
        return f'<ANNOTATION><{tag} ANNOTATION_ID="a{key}" {links}>{value}</{tag}></ANNOTATION>'

    def child(key, parent, text):
        value = f"<ANNOTATION_VALUE>{text}</ANNOTATION_VALUE>" if text else "<ANNOTATION_VALUE />"
        return annotation("REF_ANNOTATION", key, f'ANNOTATION_REF="a{parent}"', value)

    times = enumerate([0, 1100, 2400, 3600, 5500, 6600])
    slots, value = (
        'TIME_SLOT_REF1="ts{}" TIME_SLOT_REF2="ts{}"',
        "<ANNOTATION_VALUE>{}</ANNOTATION_VALUE>",
    )
    parts = {
        "slots": [f'<TIME_SLOT TIME_SLOT_ID="ts{n}" TIME_VALUE="{time}"/>' for n, time in times],
        "refs": [
            annotation(
                "ALIGNABLE_ANNOTATION", n, slots.format(2 * n, 2 * n + 1), value.format(f"t.{n}")
            )
            for n in range(3)
        ],
        "texts": [child(3, 0, "Mine, &#233;"), child(4, 1, "")],
        "notes": [child(5, 0, "À moi"), child(6, 1, "")],
    }
    return TOOLBOX.format(**{name: "\n".join(x) * has_segments for name, x in parts.items()})


def is_subsequence(old, new):
    rest = iter(new)
    return all(item in rest for item in old)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("UTF-8", "\n"), ("UTF-16", "\r\n"), ("ISO-8859-1", "\n")]
)
def test_a_toolbox_file_only_gains_text(fill, prepared, encoding, newline):
    speak(Path("in/rec.wav"), [*SPEECH[:-1], (6.5, '<é&"猫\x01>')])
    text = toolbox().replace("UTF-8", encoding).replace("\n", newline)
    (path := Path("in/talk.eaf")).write_bytes(text.encode(encoding))
    copy = fill(path)
    assert path.read_bytes() == text.encode(encoding)
    tiers, new = read(copy), copy.read_bytes().decode(encoding)
    assert tiers["tx@A"][:2] == [(0, 1.1, "Mine, é"), (2.4, 3.6, "three hm")]
    assert tiers["tx@A"][2] == (5.5, 6.6, r'two <é&"猫\x01>')
    assert tiers["ft@A"] == [(0, 1.1, "À moi")] and tiers["ref@A"] == read(path)["ref@A"]
    assert tiers["w2v doubtful: tx@A"] == [(3.1, 3.4, "hm (20%)")]
    assert new.count("\n") == new.count(newline)
    # Take out what was added, and the original is left.
    for added in (
        r'<TIER [^>]*"w2v.*</TIER>',
        r'<LINGUISTIC_TYPE [^>]*"w2v[^>]*>',
        r'<TIME_SLOT [^>]*"ts([6-9]|\d\d)"[^>]*>',
        r"<ANNOTATION>\s+<REF.*?</ANNOTATION>",
    ):
        new = re.sub(rf"\s+{added}", "", new, flags=re.DOTALL)
    new = new.replace(">three hm</ANNOTATION_VALUE>", "/>").replace("../in/", "./")
    assert new.replace('">78<', '">70<') == text
    ids = re.findall(r'ANNOTATION_ID="a(\d+)"', copy.read_bytes().decode(encoding))
    assert sorted(map(int, ids)) == [*range(7), *range(71, 79)]
    assert prepared("out")[0][:2] == ["mine é", "three hm"]


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be", "cp1252"])
def test_a_textgrid_keeps_its_form_and_its_pauses(fill, form, encoding):
    speak(Path("in/talk.wav"), SPEECH)
    path = write(Path("in/talk.TextGrid"), {"text": SEGMENTS, "notes": SEGMENTS}, form=form)
    text = "\ufeff" * ("16" in encoding) + path.read_text("utf-8") + "! e\n"
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    copy = fill(path, *["--encoding", encoding] * (encoding == "cp1252"))
    new = copy.read_bytes().decode(encoding)
    assert new.count("\n") == new.count("\r\n") and ("xmin" in new) == (form == "long_textgrid")
    old = text.replace("size = 2", "size = 5").replace("<exists>\n2", "<exists>\n5")
    assert re.sub("three hm|two one|\r", "", new).startswith(old.rstrip())
    copy.write_text(new.lstrip("\ufeff").replace("! e", ""), "utf-8")
    assert read(copy)["text"] == FILLED and texts(copy, "notes") == ["Mine, é"]


label = st.text("ab é猫<&>'\"!=1", max_size=6).map(str.strip)
segments = st.lists(st.tuples(st.integers(0, 7), label), unique_by=lambda x: x[0], max_size=5).map(
    lambda entries: [(n + 0.25, n + 1, text) for n, text in sorted(entries)]
)


@both
@settings(derandomize=True, max_examples=20, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    own=segments,
    others=st.dictionaries(st.text("xyé<& ", min_size=1).map("n{}n".format), segments, max_size=3),
)
def test_every_earlier_annotation_stays(talk, fill, own, others):
    for path in (talk, Path("out", talk.name)):
        path.unlink(missing_ok=True)
    before = read(write(talk, {"tx": own, **others}))
    after = read(fill(talk, "--tier", "tx"))
    assert is_subsequence(before.pop("tx"), after.pop("tx"))
    assert {name: tier for name, tier in after.items() if not name.startswith("w2v")} == before


@both
def test_a_second_pass_adds_to_the_same_tiers(talk, fill, prepared, caplog):
    first = fill(write(talk, {"tx": SEGMENTS, "translation": [(0.4, 1.5, "Mien"), (2.8, 4, "")]}))
    root = "--audio-root", "in"
    assert read(first)["tx"] == FILLED and texts(first, "translation") == ["Mien"]
    assert prepared("out", *root)[0] == ["mine é", "three hm", "two one"]
    assert read(fill(first, *root, folder="same")) == read(first)
    assert "nothing to fill" in caplog.text
    correct(first, "tx", "Mine, é", "")
    correct(first, "tx", "three hm", "")
    second = fill(first, *root, folder="again")
    assert list(read(second)) == list(read(first))
    assert texts(second, "w2v words: tx") == [word for _, word in SPEECH]
    assert "wrote them: 3 segments" in prepared("again", *root)[1]


@both
def test_align_times_the_words_of_new_and_corrected_segments(talk, fill, prepared, caplog):
    write(talk, {"tx": [*FILLED[:2], (5.9, 7, "")]})
    first, root = fill(talk, command="align"), ("--audio-root", "in")
    assert read(first)["tx"] == FILLED[:2]
    assert read(first)["w2v words: tx"][1:3] == [(1, 1.3, "é"), (3, 3.3, "three")]
    assert "as a model wrote" not in prepared("out", *root)[1]
    correct(first, "tx", "three hm", "tři čtyři pět")
    second = fill(first, *root, command="align", folder="again")
    assert texts(second, "w2v words: tx") == ["Mine,", "é", "tři", "čtyři"]
    assert "aligned 1 of 1 segment" in caplog.text and "At 3.80 s, not spoken: pět" in caplog.text
    correct(second, "tx", "Mine, é", "yours")
    correct(second, "w2v words: tx", "é", "by hand")
    third = fill(second, *root, command="align", folder="third")
    assert read(third) == read(second) and "kept the earlier words of 1 segment" in caplog.text


@both
def test_a_tier_without_segments_is_cut_at_pauses(talk, fill):
    copy = fill(write(talk, {"Ana": []}) if talk.suffix != ".eaf" else write(talk, {"tx": []}))
    tier = read(copy)["tx" if talk.suffix == ".eaf" else "Ana"]
    assert tier == [(0.25, 1.8, "one two"), (2.75, 4.3, "three hm"), (5.75, 7.3, "two one")]


def test_a_template_gets_segments_on_its_parent_tier(fill):
    speak(Path("in/rec.wav"), SPEECH)
    Path("in/talk.eaf").write_text(toolbox(has_segments=False), "utf-8")
    tiers = read(fill(Path("in/talk.eaf")))
    assert tiers["tx@A"] == [(0, 1.4, "one two"), (2.35, 3.9, "three hm"), (5.35, 6.9, "two one")]
    assert tiers["ref@A"] == tiers["ft@A"] == []


def test_the_undivided_rest_of_a_textgrid_is_cut_at_pauses(fill):
    speak(Path("in/a.wav"), SPEECH, seconds=40)
    copy = fill(write(Path("in/a.TextGrid"), {"text": SEGMENTS[:1]}, seconds=40))
    assert read(copy)["text"] == [SEGMENTS[0], (2.75, 4.3, "three hm"), (5.75, 7.3, "two one")]


@pytest.mark.parametrize("suffix", ["TextGrid"])
def test_praats_sounding_intervals_are_filled(talk, fill, prepared):
    labels = [(0, 2.8, "silent"), (2.8, 4, "sounding"), (4, 5, "sounding"), (5, 8, "silent")]
    copy = fill(write(talk, {"silences": labels}))
    assert texts(copy, "silences") == ["silent", "three hm", "sounding", "silent"]
    assert prepared("out", "--audio-root", "in")[0] == ["three hm"]


@pytest.mark.parametrize("suffix", ["TextGrid"])
@pytest.mark.parametrize("tiers", ["*", "Ana"])
def test_one_speakers_pause_does_not_get_anothers_words(talk, fill, tiers):
    write(
        talk,
        {"Ana": [(0.4, 1.5, ""), (5.9, 7, "")], "Ben": [(2.8, 4, "" if tiers == "*" else "his")]},
    )
    copy = fill(talk, "--tier", tiers)
    assert texts(copy, "Ana") == ["one two", "two one"]
    assert texts(copy, "Ben") == ["three hm" if tiers == "*" else "his"]


def test_each_speaker_is_heard_on_their_own_microphone_or_channel(run, fill):
    speak(Path("in/ana.wav"), [(1, "one")])
    speak(Path("in/ben.wav"), [(1, "two")], [(1, "three")])
    path = write(Path("in/talk.eaf"), {"tx@ana": [(0.5, 2, "")], "tx@ben": [(0.5, 2, "")]})
    eaf = pympi.Eaf(str(path))
    for name in ("ana", "ben"):
        eaf.add_linked_file(f"file:///C:/{name}.wav", mimetype="audio/x-wav")
    path.unlink()
    eaf.to_file(str(path))
    speak(Path("in/other.wav"), SPEECH)
    for folder in ("out", "in/drafts", "in/drafts"):
        run("transcribe", "in", "--format", "eaf", "--output-dir", folder, "--channel", "ben=right")
        assert sorted(path.name for path in Path(folder).iterdir()) == ["other.eaf", "talk.eaf"]
    assert (texts("out/talk.eaf", "tx@ana"), texts("out/talk.eaf", "tx@ben")) == (
        ["one"],
        ["three"],
    )
    links = pympi.Eaf("out/talk.eaf").media_descriptors
    assert [link["RELATIVE_MEDIA_URL"] for link in links] == ["../in/ana.wav", "../in/ben.wav"]


@both
@pytest.mark.parametrize(
    ("tiers", "options", "message"),
    [
        ({"Ana": SEGMENTS, "English": SEGMENTS}, "", "--tier English  (1 with text"),
        ({"notes": SEGMENTS}, "", "cannot tell which tiers to fill"),
        ({"a": [], "b": []}, "--tier a --tier b", "cannot tell who speaks"),
        ({"tx": SEGMENTS}, "--tier tx --tier ft", "--tier ft names no tier"),
        ({"tx": SEGMENTS}, "--channel ben=left", "--channel: no clip"),
        ({"tx": SEGMENTS}, "--format srt", "is copied in its own format"),
    ],
)
def test_what_is_unclear_is_refused(run, talk, tiers, options, message):
    write(talk, tiers)
    assert message in run("transcribe", talk, "--output-dir", "out", *options.split(), status=1)
    assert not list(Path().glob("out/*"))


def test_bad_files_stop_no_others_and_get_no_new_draft(run):
    for name in "abc":
        speak(Path(f"in/{name}.wav"), SPEECH)
    Path("in/a.eaf").write_text("<ANNOTATION_DOCUMENT>\n<")
    write(Path("in/b.eaf"), {"tx": [(9, 10, "")]})
    write(Path("in/c.eaf"), {"tx": SEGMENTS})
    write(Path("in/lost.eaf"), {"tx": SEGMENTS})
    errors = run("transcribe", "in", "--format", "eaf", "--output-dir", "out", status=1)
    assert "a.eaf:2: the XML is damaged" in errors and "lost.eaf: no recording" in errors
    assert re.search(r"b.eaf:\d+: the segment runs from 9 s", errors)
    assert [path.name for path in Path("out").iterdir()] == ["c.eaf"]
    assert "--tier is for an existing" in run("transcribe", "in/a.wav", "--tier", "tx", status=1)
    assert "and its TEXT" in run("align", "in/a.wav", status=1)
    assert "no text to align" in run("align", "in/b.eaf", status=1)


@both
def test_corrected_words_do_not_hide_unintelligible_speech(talk, fill, prepared):
    copy = fill(write(talk, {"tx": [FILLED[0], (2.8, 4, "a b [unintelligible]")]}), command="align")
    correct(copy, "w2v words: tx", "b", "c")
    assert prepared("out", "--audio-root", "in")[0] == ["mine é"]
