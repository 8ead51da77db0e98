"""Training on several splits, through the options and the real command."""

import itertools
import math
import operator
import re

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from tests.batching.sources import write_sources
from tests.plugin.helpers import ALL_RANDOMNESS, NO_RANDOMNESS, column, distance
from tests.plugin.test_endings import cut_short
from tests.plugin.test_resume import KEEP_EACH, run_in, stopped_copy
from tests.support import train
from w2v_plugin.corpus.selection import Mix
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.settings import mix_of
from w2v_plugin.run.command import quote_commas

slow = pytest.mark.slow
BOTH = "dataset.train_subset=train_a,train_b"
WEIGHTED = BOTH, "task.mix_weights=1,3"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("sources"))


def config(splits="a,b", weights=None, temperature=None):
    task = {"mix_weights": weights, "mix_temperature": temperature}
    return OmegaConf.create({"dataset": {"train_subset": splits}, "task": task})


@pytest.mark.parametrize("weights", [[3, 0.5], "3,0.5", " 3 , 5e-1", ["3", ".5"]])
def test_weights_are_a_list_or_text(weights):
    assert mix_of(config("a, b", weights)) == Mix(weights=[3, 0.5])


@pytest.mark.parametrize(
    "settings,words",
    [
        ({"weights": [1, 2, 3]}, "has 3 weights, but dataset.train_subset names 2 splits: a, b"),
        ({"weights": 1}, "has 1 weight, but"),
        ({"weights": []}, "has 0 weights, but"),
        ({"weights": [1, -1]}, "gives b the weight -1,"),
        ({"weights": "0,1"}, "gives a the weight 0,"),
        ({"weights": [1, math.nan]}, "gives b the weight nan,"),
        ({"weights": [math.inf, 1]}, "gives a the weight inf,"),
        ({"weights": [True, 1]}, "must be numbers"),
        ({"weights": {"a": 1, "b": 2}}, "must be numbers"),
        ({"temperature": 0.0}, "task.mix_temperature=0 must be above 0"),
        ({"temperature": -2.0}, "task.mix_temperature=-2 must be above 0"),
        ({"temperature": math.nan}, "task.mix_temperature=nan must be above 0"),
        ({"weights": [1, 1], "temperature": 2.0}, "but not both"),
        ({"splits": "a", "weights": [1]}, "task.mix_weights mixes several splits"),
        ({"splits": "a", "temperature": 1.0}, "task.mix_temperature mixes several splits"),
        ({"splits": "a,b, a"}, "names a twice"),
        ({"splits": "a,"}, "has an empty name"),
    ],
)
def test_a_bad_mix_is_refused(settings, words):
    with pytest.raises(InputError, match=re.escape(words)):
        mix_of(config(**settings))


@pytest.mark.parametrize(
    "word,value",
    [
        ("dataset.train_subset=a,b", "a,b"),
        ("+dataset.valid_subset=é, dev-2", "é, dev-2"),
        ("dataset.valid_subset='a,b'", "a,b"),
        ("task.mix_weights=3,0.5", "3,0.5"),
        ("task.mix_weights=[3,0.5]", [3, 0.5]),
    ],
)
def test_commas_need_no_quotes(word, value):
    assert OverridesParser.create().parse_override(*quote_commas([word])).value() == value


@pytest.mark.parametrize("flag", ["-m", "--multirun", "--multi"])
def test_a_sweep_keeps_its_commas(flag):
    assert quote_commas([flag, BOTH]) == [flag, BOTH]


def clips_an_epoch(data, share_of):
    """On average, from the manifests alone. `share_of` weighs a split by its name and samples."""
    sizes = {
        name: np.loadtxt(data / f"{name}.tsv", skiprows=1, usecols=1)
        for name in ("train_a", "train_b")
    }
    weights = {name: share_of(name, own.sum()) for name, own in sizes.items()}
    unit = sum(own.sum() for own in sizes.values()) / sum(weights.values())
    return sum(weights[name] * unit / own.mean() for name, own in sizes.items())


MIXES = {
    "task.mix_weights=1,3": lambda name, _: 1 if name == "train_a" else 3,
    "task.mix_temperature=5": lambda _, samples: samples ** (1 / 5),
}


@slow
@pytest.mark.parametrize("mode,mix", [*zip(("eager", "ddp", "xla"), itertools.cycle(MIXES))])
def test_a_resumed_mix_equals_an_unbroken_one(sources, pretrained, tmp_path, mode, mix, request):
    """It stops inside the second epoch, where the thinned split has moved on along its ring."""
    options = BOTH, mix, *ALL_RANDOMNESS, *KEEP_EACH, "dataset.valid_subset=valid_b,valid_a"
    options += "optimization.max_update=99", "optimization.max_epoch=3", "dataset.max_tokens=96000"
    arguments = mode, request, sources, pretrained["base"]
    whole = run_in(*arguments, tmp_path / "whole", *options)
    stop = int(column(whole, "num_updates", "train")[0]) + 1
    folder = stopped_copy(whole, f"checkpoint_2_{stop}.pt", tmp_path / "resumed")
    resumed = run_in(*arguments, folder, *options)
    assert abs(sum(column(whole, "nsentences")) - 3 * clips_an_epoch(sources, MIXES[mix])) < 2
    assert column(resumed, "ntokens") == column(whole, "ntokens")[stop:]
    assert distance(resumed.state(), whole.state()) <= (1e-5 if mode == "xla" else 0)
    assert "has changed" not in resumed.output and "repacking" not in resumed.output
    if mode == "xla":
        first, *later = column(whole, "compilations", "train")
        assert later == [first] * 2
    else:
        histories = (run.state()["extra_state"]["history"] for run in (resumed, whole))
        assert operator.eq(*histories)


@slow
def test_two_ranks_name_each_clip_by_its_own_split(pretrained, tmp_path):
    """An update holds a whole epoch, so one rank is the oracle for two."""
    data = write_sources(tmp_path / "data")
    cut_short(data / "train_b2.wav")
    labels = (data / "train_b.ltr").read_text().splitlines(True)
    (data / "train_b.ltr").write_text("".join([*labels[:4], "d e " * 50 + "|\n"]))
    options = *WEIGHTED, *NO_RANDOMNESS, "optimization.update_freq=[99]", "task.max_bad_clips=1"
    one, two = (
        train(data, pretrained["base"], tmp_path / str(ranks), *options, ranks=ranks)
        for ranks in (1, 2)
    )
    assert column(two, "nsentences") == column(one, "nsentences")
    assert column(two, "loss") == pytest.approx(column(one, "loss"), rel=1e-3)
    assert two.output.count("train_b.tsv:4 (train_b2.wav): is truncated") == 1
    assert re.search(r"1 of 5 clips left out of training.*: train_b.tsv:6 \(", two.output)


@slow
@pytest.mark.parametrize(
    "override,words",
    [
        ("dataset.train_subset=[train_a,train_c]", "no split 'train_c'. Splits found: train, "),
        ("task.mix_temperature=2", "dataset.train_subset names only train"),
    ],
)
def test_the_command_shows_what_is_wrong(sources, pretrained, tmp_path, override, words):
    run = train(sources, pretrained["base"], tmp_path, override, check=False)
    assert run.status == 1 and "Traceback" not in run.output
    assert words in run.output.rpartition("error: ")[2]
