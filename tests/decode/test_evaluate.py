import csv
import json
import logging
import re

import jiwer
import pytest
import soundfile

from tests.decode.models import write_audio
from w2v_plugin.decode.recognizer import Recognizer

LENGTHS = (1.0, 2.0, 0.6, 1.4)


@pytest.fixture
def clips(tmp_path):
    return [write_audio(tmp_path / f"{i}.wav", seconds, i) for i, seconds in enumerate(LENGTHS)]


def write_split(clips, texts, name="valid"):
    folder = clips[0].parent
    (folder / f"{name}.tsv").write_text("\n".join([str(folder), *(c.name for c in clips), ""]))
    lines = [" ".join("".join(f"{word}|" for word in text.split())) + "\n" for text in texts]
    (folder / f"{name}.ltr").write_text("".join(lines))
    return folder


def write_provenance(clips, speakers, sources=None):
    """Records that clip n is line n + 1 of a text file, and starts at second n of a recording."""
    entries = [
        {"audio": str(clip), "speaker": speakers[n], "source": sources[n] if sources else "talks"}
        | {"where": f"talk.txt:{n + 1}", "recording": "talk.wav", "start": n, "end": n + 0.5}
        for n, clip in enumerate(clips)
    ]
    lines = (json.dumps(entry) + "\n" for entry in [{"format": 1}, *entries])
    (clips[0].parent / "clips.jsonl").write_text("".join(lines))


def table_of(path):
    return list(csv.DictReader(path.read_text().splitlines(), delimiter="\t"))


def printed_table(out, title):
    """The cells of each indented line below a title, after the header."""
    lines = re.search(f"^{title}.*\n((?:  .*\n)+)", out, re.M)[1].splitlines()
    return [re.split(" {2,}", line.strip()) for line in lines[1:]]


def figures(out, name):
    """The rate, substitutions, deletions, insertions and length on the line of WER or CER."""
    return [float(x) for x in re.findall(r"[\d.]+", re.search(f"^{name} .*", out, re.M)[0])]


def test_the_report_and_the_table_agree_with_jiwer(w2v, oracle, clips, tmp_path, caplog):
    hypotheses = [*map(oracle.text, clips), ""]
    clips.append(write_audio(tmp_path / "short.wav", 0.01))
    references = [hypotheses[0], "A B", f"É {hypotheses[2]}", "", "=A1 C"]
    table = tmp_path / "out.tsv"
    data = write_split(clips, references)
    status, out, _ = w2v("evaluate", oracle.folder, data, "--hypotheses", table, "--worst", 2)
    assert status == 0 and "valid: 5 clips" in out
    words = jiwer.process_words(references, hypotheses)
    characters = jiwer.process_characters(references, hypotheses)
    for name, result, rate in (("WER", words, words.wer), ("CER", characters, characters.cer)):
        edits = [result.substitutions, result.deletions, result.insertions]
        length = result.hits + result.substitutions + result.deletions
        assert figures(out, name) == [round(100 * rate, 2), *edits, length]
    assert re.search("too short for one frame.*short.wav", caplog.text)

    rows = list(csv.DictReader(table.read_text().splitlines(), delimiter="\t"))
    assert [row["audio"] for row in rows] == list(map(str, clips))
    assert [row["hypothesis"] for row in rows] == hypotheses
    assert [row["reference"] for row in rows] == [*references[:-1], "'=A1 C"]
    kinds = ("substitutions", "deletions", "insertions")
    errors = [sum(int(row[kind]) for kind in kinds) for row in rows]
    assert sum(errors) == words.substitutions + words.deletions + words.insertions
    shown = re.findall(r"^valid.tsv:\d+ .*: (\d+) in", out, re.M)
    assert list(map(int, shown)) == sorted(errors, reverse=True)[:2]


@pytest.mark.parametrize(("case", "matched"), [(str.lower, True), (str.upper, False)])
def test_the_other_letter_case_is_matched_and_said(w2v, oracle, clips, caplog, case, matched):
    caplog.set_level(logging.INFO)
    data = write_split(clips, [case(oracle.text(clip)) for clip in clips])
    assert figures(w2v("evaluate", oracle.folder, data)[1], "CER")[0] == 0
    assert ("the case is matched" in caplog.text) == matched


def test_mixed_case_is_scored_as_written(w2v, oracle, clips):
    data = write_split(clips, [oracle.text(clip).title() for clip in clips])
    assert figures(w2v("evaluate", oracle.folder, data)[1], "CER")[0] > 0


def test_a_language_model_is_compared_with_greedy_search(w2v, oracle, clips, lm):
    references = ["a ab", "ca cc a", "bcb", "b a"]
    out = w2v("evaluate", oracle.folder, write_split(clips, references), "--lm", lm)[1]
    searched = [t.text.lower() for t in Recognizer.load(oracle.folder, lm=lm).transcribe(clips)]
    greedy = [oracle.text(clip).lower() for clip in clips]
    assert figures(out, "WER")[0] == round(100 * jiwer.wer(references, searched), 2)
    assert f"Without the language model: WER {100 * jiwer.wer(references, greedy):.2f}%" in out
    assert "Out of its vocabulary: 25.00% of the words (2)" in out


def test_tuning_finds_weights_that_write_the_references(w2v, oracle, clips, lm):
    ideal = Recognizer.load(
        oracle.folder, lm=lm, open_vocabulary=False, beam=20, lm_weight=0.5, word_score=3
    )
    data = write_split(clips, [t.text for t in ideal.transcribe(clips)], "dev")
    write_split(clips[:2], ["A", "CA"])
    command = ["evaluate", oracle.folder, data, "--lm", lm, "--no-open-vocabulary", "--beam", 20]
    out = w2v(*command, "--tune", "dev")[1]
    chosen = re.search("Tuned on dev: (.*)", out)[1].split()
    assert figures(out, "WER") == figures(w2v(*command, *chosen)[1], "WER")
    assert figures(w2v(*command, "--split", "dev")[1], "WER")[0] > 20
    assert figures(w2v(*command, "--split", "dev", *chosen)[1], "WER")[0] < 5
    assert "flatters" not in out and "flatters" in w2v(*command, "--tune", "valid")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--split dev_other", "Splits found: valid"),
        ("--labels phn", "no such label file"),
        ("--tune valid", "Give one with --lm"),
        ("--worst -1", "0 or more"),
        ("--hypotheses missing/out.tsv", "a folder that exists"),
        ("--hypotheses valid.tsv", "is read by this command"),
        ("--overwrite", "is for the file of --hypotheses or --report"),
        ("--report missing/out.html", "--report missing/out.html: give a file name"),
        ("--report out --hypotheses ./out", "Give two names"),
        ("--compare-language ces", "is for the model of --compare"),
        ("--compare-blank 0", "is for the model of --compare"),
    ],
)
def test_bad_options_are_refused(w2v, oracle, clips, monkeypatch, options, message):
    monkeypatch.chdir(write_split(clips, "ABCA"))
    status, out, errors = w2v("evaluate", oracle.folder, ".", *options.split())
    assert (status, out) == (1, "") and message in errors


def test_the_words_of_unreadable_clips_are_errors(w2v, oracle, clips, tmp_path):
    hypotheses = [oracle.text(clips[0]), "", "", ""]
    references = [hypotheses[0], "A B", "C", "AB C A"]
    data, table = write_split(clips, references), tmp_path / "out.tsv"
    clips[1].unlink()
    soundfile.write(clips[2], [float("nan")] * 9000, 16000, "FLOAT")
    clips[3].write_text("not audio")
    status, out, _ = w2v("evaluate", oracle.folder, data, "--hypotheses", table, "--suspects", 1)
    assert status == 0 and "whose words count as errors: 3\n  valid.tsv:3 (1.wav)" in out
    assert figures(out, "WER")[:4] == [round(100 * jiwer.wer(references, hypotheses), 2), 0, 6, 0]
    assert figures(out, "CER")[0] == round(100 * jiwer.cer(references, hypotheses), 2)
    rows = csv.DictReader(table.read_text().splitlines(), delimiter="\t")
    assert [row["unreadable"][:11] for row in rows] == ["", *(f"valid.tsv:{n}" for n in (3, 4, 5))]

    soundfile.write(clips[0], [float("nan")] * 9000, 16000, "FLOAT")
    status, out, errors = w2v("evaluate", oracle.folder, data)
    assert (status, out) == (1, "") and "No clip of valid could be read" in errors


def test_tuning_goes_on_past_an_unreadable_clip(w2v, oracle, clips, lm):
    texts = [oracle.text(clip) for clip in clips]
    data = write_split(clips, texts, "dev")
    write_split(clips[1:], texts[1:])
    clips[0].unlink()
    command = "evaluate", oracle.folder, data, "--lm", lm, "--beam", 4, "--tune"
    broken, whole = (w2v(*command, name)[1] for name in ("dev", "valid"))
    assert "count as errors in the tuning: 1\n" in broken
    assert re.search("--lm-weight.*", broken)[0] == re.search("--lm-weight.*", whole)[0]


@pytest.mark.parametrize("option", ["--hypotheses", "--report"])
def test_a_file_is_replaced_only_if_told_and_a_source_never(w2v, oracle, clips, tmp_path, option):
    data, table = write_split(clips, "ABCA"), tmp_path / "out"
    write_provenance(clips, ["ann"] * 4)
    command = "evaluate", oracle.folder, data, option
    assert w2v(*command, table)[0] == 0
    fresh = table.read_text()
    table.write_text(edited := fresh + "my notes\n")
    status, out, errors = w2v(*command, table)
    assert (status, out, table.read_text()) == (1, "", edited) and "--overwrite" in errors
    assert w2v(*command, table, "--overwrite")[0] == 0 and table.read_text() == fresh
    (tmp_path / "link.tsv").symlink_to(data / "valid.tsv")
    own = "link.tsv", "valid.ltr", "clips.jsonl", clips[1].name
    for source in *(data / name for name in own), oracle.folder / "vocab.json":
        before = source.read_bytes()
        assert "is read by this command" in w2v(*command, source, "--overwrite")[2]
        assert source.read_bytes() == before


def test_doubts_about_the_split_are_shown(w2v, oracle, clips, caplog):
    w2v("evaluate", oracle.folder, write_split(clips, ["A", "", "B", "C"]))
    assert "1 empty transcript" in caplog.text


def test_intervals_hold_the_rates_and_a_wrong_label_heads_the_suspects(w2v, oracle, clips):
    references = [*map(oracle.text, clips)]
    references[1], references[2] = references[1][:-1] + "AC", references[3]
    data, table = write_split(clips, references), clips[0].parent / "out.tsv"
    out = w2v("evaluate", oracle.folder, data, "--suspects", 1, "--hypotheses", table)[1]
    _, *bounds = figures(out, "95%")
    assert bounds[0] < figures(out, "WER")[0] < bounds[1]
    assert bounds[2] < figures(out, "CER")[0] < bounds[3]
    assert re.fullmatch(
        r"valid.tsv:4 \(2.wav\): doubt .*\n.*\n.*\n", out.split("disbelieves:\n")[1]
    )
    rows = csv.DictReader(table.read_text().splitlines(), delimiter="\t")
    doubts = [float(row["doubt"]) for row in rows]
    assert doubts[0] == doubts[3] == 0 and doubts[2] > doubts[1]


def test_the_open_search_is_tuned_and_compared_with_greedy(w2v, oracle, clips, lm):
    data = write_split(clips, [oracle.text(clip) for clip in clips])
    options = "--lm", lm
    usual = w2v("evaluate", oracle.folder, data, *options)[1]
    assert figures(usual, "WER")[0] > 0 and "Without the language model: WER 0.00%" in usual
    assert re.search(r"change in WER: \+[\d.]+ to \+", usual)
    both = w2v("evaluate", oracle.folder, data, *options, "--hot-word", "cab")[1]
    assert "Without the language model and hot words: WER 0.00%" in both
    tuned = w2v("evaluate", oracle.folder, data, *options, "--tune", "valid")[1]
    assert figures(tuned, "WER")[0] < figures(usual, "WER")[0]


def test_each_figure_says_how_to_read_it(w2v, oracle, clips, lm):
    texts = [oracle.text(clip) for clip in clips]
    command = "evaluate", oracle.folder, write_split(clips, texts)
    assert re.search(r"^CER 0.00%.*\n  As a rule of thumb.* is good", w2v(*command)[1], re.M)
    out = w2v(*command, "--lm", lm, "--no-open-vocabulary", "--word-score", -50)[1]
    assert "points\n  That is a clear loss from the language model." in out
    assert re.search(r"Out of its vocabulary.*\n.* is many: .* more text", out)
    write_split(clips, "ABCA")
    assert "60% or more is of no use" in w2v(*command)[1]
    write_split(clips, ["A", "AB", "CA", "BCB"])
    out = w2v(*command, "--lm", lm, "--no-open-vocabulary", "--word-score", -50)[1]
    assert "a clear gain from the language model" in out and "unknown words is fine" in out


def test_one_of_a_kind_is_singular(w2v, oracle, clips):
    out = w2v("evaluate", oracle.folder, write_split(clips[:1], [f"{oracle.text(clips[0])} É"]))[1]
    assert "valid: 1 clip, " in out and "(0 substitutions, 1 deletion, 0 insertions in" in out
    assert "did not write 1 letter in" in out and "lacks it: É (1)" in out
