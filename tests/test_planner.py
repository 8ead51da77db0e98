"""The rule by which `w2v train` plans a run."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin import InputError
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.encoders.granite import GraniteArchitecture
from w2v_plugin.encoders.mms import MmsArchitecture
from w2v_plugin.encoders.parakeet import ParakeetArchitecture
from w2v_plugin.encoders.w2v_bert import BertArchitecture
from w2v_plugin.run.pace import has_stalled
from w2v_plugin.run.planner import PLANNED_KEYS, Situation, make_plan
from w2v_plugin.run.published import TIME, settings_of
from w2v_plugin.run.recipe import seconds_of
from w2v_plugin.run.survey import Skill, Speed

CPU, GPU = Speed(7e11, True, "CPU"), Speed(6e14, False, "GPU")
LARGE = {"dim": 1024, "ffn_dim": 4096, "layers": 24, "heads": 16}
MODELS = [
    Wav2VecArchitecture(),
    Wav2VecArchitecture(**LARGE),
    MmsArchitecture(**LARGE, pre_norm=True),
    BertArchitecture(**LARGE),
    ParakeetArchitecture(),
    GraniteArchitecture(),
]
USUAL = Situation(
    hours=1,
    long_clip=6,
    valid_seconds=300,
    sizes=MODELS[0],
    skill=Skill(100, 60),
    is_ours=False,
    speed=CPU,
    given={},
)


def planned(minutes=None, **changes):
    given = changes.pop("given", {}) | ({TIME: minutes / 60} if minutes else {})
    return make_plan(replace(USUAL, given=given, **changes)).settings


def test_more_time_trains_more_layers_in_larger_batches():
    short, long = planned(1), planned(15)
    assert short["model.keep_layers"] == long["model.keep_layers"] == 7
    assert short["model.freeze_layers"] > long["model.freeze_layers"]
    assert short["dataset.max_tokens"] < long["dataset.max_tokens"]


@pytest.mark.parametrize("sizes", MODELS[4:], ids=lambda sizes: sizes.family)
def test_a_conformer_keeps_its_layers_and_adapts_to_its_own_language_gently(sizes):
    new, known = (planned(5, sizes=sizes, skill=x) for x in (Skill(100, 70), Skill(30, 15)))
    for plan in (new, known):
        assert "model.keep_layers" not in plan and plan["dataset.max_tokens"] == 12 * 16000
    assert new["model.freeze_layers"] == sizes.layers // 2
    assert known["optimization.lr"][0] <= 5e-5 < new["optimization.lr"][0] / 5


def test_only_a_run_that_repeats_its_clips_is_regularised():
    assert not planned(15, hours=10).keys() & {"model.dropout", "model.mask_prob"}
    assert planned(15, hours=0.2).keys() >= {"model.dropout", "model.mask_prob"}


@pytest.mark.parametrize(
    "case", [{"skill": Skill(40, 25)}, {"skill": Skill(100, 9)}, {"is_ours": True}]
)
def test_a_model_that_knows_the_language_or_is_ours_keeps_its_layers(case):
    assert "model.keep_layers" not in planned(2, **case)


@pytest.mark.parametrize("sizes,recipe", [(MODELS[0], "base_1h"), (MODELS[3], "w2v_bert")])
def test_a_very_long_run_has_the_published_settings(sizes, recipe):
    plan, published = planned(6000, sizes=sizes, speed=GPU), settings_of(recipe)
    for key in ("optimization.lr", "model.mask_prob", "model.mask_channel_prob"):
        assert plan[key] == published[key]
    assert plan["model.bias_lr_scale"] == plan["model.lowest_lr_scale"] == 1
    assert not plan.keys() & {"model.keep_layers", "model.freeze_layers"}


def test_the_users_frozen_layers_and_devices_are_allowed_for():
    assert "model.keep_layers" not in planned(2, given={"model.freeze_layers": 8})
    four = planned(60, speed=GPU, given={"distributed_training.distributed_world_size": 4})
    one = planned(60, speed=GPU)
    audio = (x["dataset.max_tokens"] * x["optimization.update_freq"][0] for x in (four, one))
    assert 4 * next(audio) == pytest.approx(next(audio), rel=0.05)


def test_a_short_run_scores_a_part_of_a_long_validation_split():
    assert "dataset.max_valid_steps" in planned(2, valid_seconds=7200)
    assert "dataset.max_valid_steps" not in planned(valid_seconds=7200) | planned(15)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.builds(
        Situation,
        hours=st.floats(1e-4, 1e4),
        long_clip=st.floats(0.1, 100),
        valid_seconds=st.just(0) | st.floats(0.1, 1e5),
        sizes=st.sampled_from(MODELS),
        skill=st.none() | st.builds(Skill, st.floats(0, 200), st.floats(0, 200)),
        is_ours=st.booleans(),
        speed=st.sampled_from([CPU, GPU]),
        given=st.fixed_dictionaries(
            {},
            optional={
                TIME: st.floats(1e-4, 100),
                "optimization.max_update": st.integers(1, 10**6),
                "optimization.max_epoch": st.integers(1, 100),
                "optimization.lr": st.just([1e-5]),
                "distributed_training.distributed_world_size": st.integers(1, 8),
                "model.keep_layers": st.integers(1, 12),
                "dataset.max_tokens": st.integers(16000, 10**7),
            },
        ),
    )
)
def test_every_plan_can_run_and_leaves_the_users_options_alone(case):
    plan = make_plan(case).settings
    assert not plan.keys() & case.given.keys()
    assert plan.keys() <= set(PLANNED_KEYS)
    both = case.given | plan
    assert both.get("model.freeze_layers", 0) < both.get("model.keep_layers", case.sizes.layers)
    assert 0 < both["optimization.lr"][0] <= 1e-3 and 0 <= both.get("model.mask_prob", 0) <= 0.75
    limits = TIME, "optimization.max_update", "optimization.max_epoch"
    assert both.get("dataset.validate_interval_updates") or both.keys() & set(limits)


@pytest.mark.parametrize(
    "text,seconds",
    [
        ("90s", 90),
        ("30m", 1800),
        ("2h", 7200),
        ("1.5 H", 5400),
        ("1h30m", 5400),
        ("5 minutes", 300),
    ],
)
def test_a_time_is_read_as_people_type_it(text, seconds):
    assert seconds_of(text) == seconds


@pytest.mark.parametrize(
    "text", ["30", "", "0m", "-5m", "1,5h", "5ms", "2d", "1:30", "m", 0, float("nan")]
)
def test_an_unclear_time_is_refused(text):
    with pytest.raises(InputError, match="such as 90s"):
        seconds_of(text)


def test_a_time_and_a_published_recipe_are_not_both_taken(corpus, pretrained, w2v):
    words = "train", corpus, "--model", pretrained["base"], "--time", "5m", "--dry-run"
    for more in (["--recipe", "demo"], ["lr_scheduler._name=cosine"], [f"{TIME}=1"]):
        status, _, error = w2v(*words, *more)
        assert status == 1 and "--time" in error


TORCHRUN = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "RANK": "0"}
SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost"}


@pytest.mark.parametrize(
    "variables,options,joiner",
    [
        (TORCHRUN | {"WORLD_SIZE": "2"}, [], "torchrun"),
        (TORCHRUN | {"WORLD_SIZE": "1"}, [], None),
        ({"WORLD_SIZE": "2"}, [], None),
        (SRUN, ["port=29500"], "distributed_port"),
        (SRUN, ["port=-1"], None),
        (SRUN, [], None),
        ({}, ["port=29500"], None),
        ({}, ["init_method=tcp://127.0.0.1:29500", "world_size=2"], "distributed_init_method"),
        ({}, ["init_method=tcp://127.0.0.1:29500"], None),
    ],
)
def test_the_commands_of_one_run_do_not_each_make_a_plan(
    corpus, pretrained, w2v, monkeypatch, variables, options, joiner
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    words = ["train", corpus, "--model", pretrained["base"], "--device", "cpu", "--dry-run"]
    words += [f"distributed_training.distributed_{x}" for x in options]
    assert f"--config-name {'base_10m' if joiner else 'auto'} " in w2v(*words)[1]
    if joiner:
        assert f"{joiner} joins cannot make one plan. On one" in w2v(*words, "--time", "5m")[2]


@pytest.mark.parametrize(
    "scores,blanks,stalled",
    [
        ([50, 40, 30], 50, False),
        ([50, 40, 41, 39.9, 42], 50, True),
        ([50, 40, 41, 38, 42], 50, False),
        ([100, 100, 100, 100], 100, False),
    ],
)
def test_a_stall_needs_three_validations_without_a_clear_gain(scores, blanks, stalled):
    entries = [
        {"wer": 100, "cer": x, "blanks": blanks, "loss": 9 - n} for n, x in enumerate(scores)
    ]
    assert has_stalled(entries) == stalled
