"""A text with a gap in it is left out."""

import pytest

from tests.prepare.fieldwork import texts, write_eaf, write_list
from tests.prepare.sources import write_audio, write_text
from w2v_plugin.prepare import FilterOptions, Options, SourceOptions, SplitOptions, pipeline
from w2v_plugin.prepare.long_recordings import TimedWord

MARKS = (
    *("xxx", "XXX,", "xxxx", "yyy", "(xx)", "[unintelligible]", "[Inaudible 00:12:31]", "[???]"),
    *("<unintelligible>", "(unintelligible)", "((inaudible))", "(( ))", "{unclear}", "(unv.)"),
    *("[2 words unclear]", "<inaudible/>", "[нрзб]"),
)
WORDS = ("xx", "XXXI", "maxxxi", "xxx'a", "quoi ???", "unclear", "(it is unclear why)", "[noise]")


@pytest.mark.parametrize("layout", ["table", "elan"])
def test_marked_clips_are_left_out_and_listed(layout, folder, out, prepare):
    said = [f"so {word} then" for word in (*MARKS, *WORDS)]
    if layout == "table":
        write_list(folder / "list.csv", [(f"{n}.wav", text, "") for n, text in enumerate(said)])
    else:
        write_eaf(folder / "a.eaf", {"ana": [(n / 2, n / 2 + 0.4, x) for n, x in enumerate(said)]})
    assert f"Left out {len(MARKS)} (marked as unintelligible" in prepare(folder, "--valid-share", 0)
    assert len(texts(out, "train")) == len(WORDS)


def test_a_rule_for_the_mark_keeps_the_clip(folder, out, prepare):
    write_eaf(folder / "a.eaf", {"ana": [(0, 1, "so [inaudible] then"), (2, 3, "século XXX")]})
    prepare(folder, "--valid-share", 0, "--replace", "[inaudible]=", "--replace", "XXX=trinta")
    assert texts(out, "train") == ["so then", "século trinta"]


def test_of_an_aligned_recording_only_the_marked_part_goes(folder, out):
    write_audio(folder / "a.wav", 16 * 16000)
    write_text(folder / "a.txt", ["first (( )) last"])

    def align(audio, text):
        return [TimedWord(f"{x} ", 5 * n, 5 * n + 1, True) for n, x in enumerate(text.split())]

    options = Options(filters=FilterOptions(max_seconds=3), split=SplitOptions(valid_share=0))
    assert "unintelligible" in pipeline.prepare([(folder, SourceOptions())], out, options, align)
    assert texts(out, "train") == ["first", "last"]
