"""HTML's tags and entities never become labels, and text that only looks like them stays."""

import html
import json

import pyarrow as pa
import pympi
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tests.prepare.sources import read_clips, write_audio, write_csv, write_text
from tests.prepare.test_annotations import write_grid
from w2v_plugin.prepare import TextOptions
from w2v_plugin.prepare.cleaning import Cleaner, without_html

WRITTEN = "<p class='x'>It&#39;s <b>un</b>told<br/>caf&eacute;&nbsp;&amp; rock&reggae</p><p>a < b"
CLEAN = "it's untold café & rock&reggae a < b"


def elan(folder):
    eaf = pympi.Eaf()
    eaf.add_annotation("default", 0, 1000, WRITTEN)
    eaf.to_file(str(folder / "a1.eaf"))


WRITERS = {
    "csv": lambda f: write_csv(f / "t.csv", [("path", "text"), ("a1.wav", WRITTEN)]),
    "json": lambda f: write_text(f / "t.jsonl", [json.dumps({"path": "a1.wav", "text": WRITTEN})]),
    "parquet": lambda f: parquet.write_table(
        pa.table({"path": ["a1.wav"], "text": [WRITTEN]}), f / "t.parquet"
    ),
    "pairs": lambda f: write_text(f / "a1.txt", [WRITTEN]),
    "listing": lambda f: write_text(f / "prompts", [f"a1 {WRITTEN}"]),
    "srt": lambda f: write_text(f / "a1.srt", ["1", "00:00:00,000 --> 00:00:01,000", WRITTEN]),
    "textgrid": lambda f: write_grid(f / "a1.TextGrid", {"text": [(0, 1, WRITTEN)]}),
    "elan": elan,
}


@pytest.mark.parametrize("layout", WRITERS)
def test_in_every_layout(layout, tmp_path, out, prepare):
    WRITERS[layout](write_audio(tmp_path / "in" / "a1.wav").parent)
    prepare(tmp_path / "in", "--valid-share", 0)
    assert read_clips(out, "train") == [(16000, CLEAN)]


def replaced(text, *rules):
    return Cleaner(TextOptions(replace=rules), turkish_i=False).replace(text)


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ('<a href="x?a=1&b=>2" download>he</a>re<BR>now', "here now"),
        ("<font color=#fff>one</font><ul><li>two<li>three</ul>", "one two three"),
        ("<!-- note -->one<style>p {}</style><o:p></o:p>", "one"),
        ("<ruby>今<rp>(</rp><rt>いま</rt><rp>)</rp></ruby>日", "今日"),
        ("&amp;quot;so&amp;quot; &lt;i&gt;it&lt;/i&gt;", '"so" it'),
        ("CAF&Eacute;&NBSP;AU&nbsp LAIT &#x2019;&#146;", "CAFÉ AU LAIT ’’"),
        ("cafe&#769;", "café"),
        ('<foreign lang="en">hello</foreign> du', "hello du"),
        ("""a<break time="1s"/>b <x:y on id='>'>c</x:y> <w n=1>d</w><pause />""", "a b c d"),
        ("one<i>two</i> <td nowrap>c", "onetwo c"),
        ("<lang:English>hello</lang:English>", "hello"),
        ("he said <<hello>> ok, <<time>> &lt;&lt;a&gt;&gt;", "he said hello ok, time a"),
    ],
)
def test_forms_of_html(written, plain):
    assert replaced(written) == plain


@pytest.mark.parametrize(
    "text",
    [
        "a < b and b > c",
        "if a<b and c>d",
        "AT&T, R&D; Q&A; this&nothing, copy&copy",
        "x<y and z=1>0 <3",
        "&#" + "9" * 5000 + ";",
    ],
    ids=range(5),
)
def test_other_text_stays(text):
    assert replaced(text) == text


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.text("xyé'\"&<>", min_size=1), st.sampled_from(["p", "div", "td"]))))
def test_what_the_html_module_escapes_comes_back(blocks):
    page = "".join(f"<{tag}><em>{html.escape(word)}</em></{tag}>" for word, tag in blocks)
    assert without_html(page).split() == [word for word, _ in blocks]


def test_rules_see_plain_text_unless_they_name_html(tmp_path, out, prepare):
    write_audio(tmp_path / "in" / "a.wav")
    write_text(tmp_path / "in" / "a.txt", ["<i>sighs</i> R&amp;D <b>3/4</b> <noise>"])
    rules = "--replace", "&= and ", "--replace", "3/4=most", "--replace", "<noise>="
    prepare(tmp_path / "in", *rules, "--replace-regex", "<i>.*?</i>", "", "--valid-share", 0)
    assert read_clips(out, "train") == [(16000, "r and d most")]
