"""`w2v check` fails on the mistakes that stop a run, and passes right data that resembles them."""

import numpy as np
import pytest
import soundfile

from tests.data.folders import assert_mentions
from tests.support import write_corpus

ENGLISH = "abcdefghijklmnopqrstuvwxyz"


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    """Files of 0.5 to 4 s, named by their tenths of a second."""
    folder = tmp_path_factory.mktemp("audio")
    for tenths in range(5, 41):
        soundfile.write(folder / f"{tenths}.wav", np.full(1600 * tenths, 0.1), 16000)
    return folder


@pytest.fixture
def check(audio, tmp_path, w2v):
    """Checks a split of 36 sentences, after `change` has had the list of their texts."""

    def run(change, split="train", letters=ENGLISH):
        draw = np.random.default_rng(0)
        lengths = draw.permutation(range(5, 41))
        texts = ["".join(draw.choice([*ENGLISH, *"||||"], int(1.4 * n))) for n in lengths]
        rows = [audio, *(f"{n}.wav\t{1600 * n}" for n in lengths)]
        for name, lines in (
            (f"{split}.tsv", rows),
            (f"{split}.ltr", map(" ".join, change(texts))),
            ("dict.ltr.txt", (f"{letter} 1" for letter in letters + "|")),
        ):
            (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return w2v("check", tmp_path)[:2]

    return run


def replacing(old, new):
    return lambda texts: [text.translate(str.maketrans(old, new)) for text in texts]


def without_bars(texts):
    return [text.replace("|", "a") for text in texts]


MISTAKES = {
    "shifted from the start": (lambda x: [*x[1:], x[0]], "label_order", "1 line earlier"),
    "shifted from the middle": (
        lambda x: [*x[:18], x[0], *x[18:-1]],
        "label_order",
        "1 line later",
    ),
    "shifted far": (lambda x: x[7:] + x[:7], "label_order", "7 lines earlier"),
    "sorted apart": (sorted, "label_order", "same order"),
    "accents": (replacing("ace", "áčě"), "dictionary", "'č'"),
    "one common letter": (replacing("e", "é"), "dictionary", "'é'"),
    "no bars": (without_bars, "word_breaks", "no word breaks"),
    "no text": (lambda x: [""] * len(x), "empty_labels", "36 of the 36 clips"),
}


@pytest.mark.parametrize("kind", MISTAKES)
def test_a_mistake_is_an_error_that_names_the_setting(check, kind):
    change, name, cause = MISTAKES[kind]
    status, output = check(change)
    (error,) = (line for line in output.splitlines() if line.startswith("error: "))
    assert status == 1 and cause in error and error.endswith(f"task.skip_checks={name}")


def test_no_setting_is_offered_where_none_gets_past(check):
    status, output = check(replacing("abcdefghijkl", "αβγδεζηθικλμ"))
    assert status == 1 and "the dictionary lacks" in output and "skip_checks" not in output


def test_a_few_unknown_symbols_are_only_listed(check):
    status, output = check(lambda texts: [texts[0] + "é7", texts[1] + "é", *texts[2:]])
    assert status == 0
    assert_mentions(output, "'é' (2 times, first on line 1)", "0 errors, 1 warning")


def test_a_held_out_split_may_have_symbols_that_training_lacks(check):
    status, output = check(replacing("ace", "áčě"), split="valid")
    assert status == 0 and "lacks 3 symbols" in output


def test_chinese_needs_no_word_breaks(check):
    han = "".join(chr(0x4E00 + number) for number in range(26))
    assert check(lambda x: replacing(ENGLISH, han)(without_bars(x)), letters=han)[0] == 0


@pytest.fixture
def merged(tmp_path, w2v):
    for seed, name in enumerate(("north", "south")):
        write_corpus(tmp_path / name, train=6, valid=2, seed=seed)
        for suffix in ("tsv", "ltr"):
            (tmp_path / name / f"valid.{suffix}").unlink()
        for path in (tmp_path / name).glob("valid*.wav"):
            path.unlink()
    assert w2v("prepare", tmp_path / "north", tmp_path / "south", tmp_path / "data")[0] == 0
    return tmp_path / "data"


def test_a_folder_of_two_sources_is_clean(merged, w2v):
    status, output, _ = w2v("check", merged)
    assert status == 0
    assert_mentions(output, "train_north:", "valid_south:", "0 errors, 0 warnings")


def test_a_held_out_split_that_is_part_of_the_training_is_still_named(merged, w2v):
    for suffix in ("tsv", "ltr"):
        (merged / f"test.{suffix}").write_bytes((merged / f"train_north.{suffix}").read_bytes())
    status, output, _ = w2v("check", merged)
    assert status == 1 and "repeats" not in output
    assert_mentions(output, "test.tsv has the sound of 5 training clips", "1 error, 0 warnings")
