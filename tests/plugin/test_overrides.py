"""Settings as people type them, and the files that they bring."""

import math
import shutil

import pytest

from tests.plugin.helpers import OUR_NAMES, STOCK_RECIPES, column
from tests.support import BIN, execute, train

QUICK = "checkpoint.no_save=true", "dataset.disable_validation=true"


def test_the_plus_is_needless_and_still_works(corpus, pretrained, tmp_path):
    settings = "model.dropout_input=0.25", "+model.mask_prob=0.4", "+common.seed=7"
    cfg = train(corpus, pretrained["base"], tmp_path, *settings, "+run_name=x").state()["cfg"]
    found = cfg["model"]["dropout_input"], cfg["model"]["mask_prob"], cfg["common"]["seed"]
    assert found == (0.25, 0.4, 7)


@pytest.mark.parametrize(
    "override,nearest",
    [
        ("optimization.max_updates=5", "optimization.max_update"),
        ("+common.sed=5", "common.seed"),
        ("optimizer.max_update=5", "optimization.max_update"),
        ("+max_epoch=5", "optimization.max_epoch"),
        ("lr_scheduler.warmup_updates=5", "lr_scheduler.warmup_steps"),
    ],
)
def test_an_unknown_option_names_the_nearest(corpus, pretrained, tmp_path, override, nearest):
    run = train(corpus, pretrained["base"], tmp_path, override, check=False)
    key = override.lstrip("+").partition("=")[0]
    assert run.status == 1 and f"no option {key}. The nearest are {nearest}" in run.output


@pytest.mark.parametrize(
    "text,nearest",
    [
        ("dataset: {max_token: 5}", "dataset.max_tokens"),
        ("task: {_name: static_audio_finetuning, lables: ltr}", "task.labels"),
    ],
)
def test_an_unknown_option_in_a_file_names_the_nearest(tmp_path, text, nearest):
    (tmp_path / "own.yaml").write_text(f"# @package _group_\n{text}\n")
    words = "--user-dir", "w2v_plugin", "--config-dir", tmp_path, "--config-name", "own"
    run = execute([BIN / "fairseq-hydra-train", *words], tmp_path, check=False)
    assert run.status == 1 and f"The nearest are {nearest}" in run.output


@pytest.mark.parametrize(
    "settings,shares",
    [
        ("lr_scheduler._name=cosine", [(1 + math.cos(math.pi * n / 4)) / 2 for n in (1, 2, 3)]),
        ("lr_scheduler=inverse_sqrt lr_scheduler.warmup_updates=2", [0.5, 1, (2 / 3) ** 0.5]),
        ("lr_scheduler._name=fixed ~lr_scheduler.phase_ratio optimizer._name=sgd", [1, 1, 1]),
        ("lr_scheduler.warmup_steps=2", [0.505, 1, 1]),
    ],
)
def test_the_scheduler_changes_in_one_setting(corpus, pretrained, tmp_path, settings, shares):
    run = train(corpus, pretrained["base"], tmp_path, *QUICK, *settings.split())
    assert column(run, "lr")[:3] == pytest.approx([1e-4 * share for share in shares], rel=1e-4)


def test_huberts_own_recipe_trains_with_its_labels_apart(corpus, pretrained, tmp_path):
    data, labels = shutil.copytree(corpus, tmp_path / "data"), tmp_path / "labels"
    labels.mkdir()
    for file in data.glob("*.ltr*"):
        file.rename(labels / file.name)
    recipes = STOCK_RECIPES.parents[2] / "hubert/config/finetune"
    command = [BIN / "fairseq-hydra-train", "--user-dir", "w2v_plugin", "--config-dir", recipes]
    command += ["--config-name", "base_10h", *OUR_NAMES, f"task.data={data}", "common.cpu=true"]
    command += [f"task.label_dir={labels}", f"model.w2v_path={pretrained['base']}"]
    command += [
        f"hydra.run.dir={tmp_path}",
        "optimization.max_update=2",
        "task.max_keep_size=16000",
        "task.max_left_out=1",
    ]
    run = execute(command, tmp_path / "checkpoints", cwd=tmp_path)
    assert run.logged("valid")[-1]["ntokens"] == len((labels / "valid.ltr").read_text().split())
    assert "left out of training (too long)" in run.output


@pytest.mark.parametrize("name,same", [("cuda", "gpu"), ("xla", "tpu")])
@pytest.mark.slow
def test_a_device_has_two_names(tmp_path, name, same):
    words = BIN / "fairseq-hydra-train", "--user-dir", "w2v_plugin", "--config-name", "demo"
    runs = [execute([*words, f"device={x}", "--cfg", "job"], tmp_path) for x in (name, same)]
    shown = [run.output.split("# @package")[1] for run in runs]  # DeepSpeed logs as it is imported
    assert shown[0] == shown[1] and ("tpu: true" in shown[0]) == (name == "xla")


def test_a_cache_of_zero_holds_nothing(corpus, pretrained, tmp_path):
    for size, used in ((0, False), (1, True)):
        options = *QUICK, f"task.feature_cache_gb={size}"
        run = train(corpus, pretrained["base"], tmp_path, *options, prelude=announce_cache)
        assert ("the cache was asked" in run.output) == used


def announce_cache():
    from w2v_plugin.batching.batch import FeatureCache

    FeatureCache.get = lambda *_: print("the cache was asked", flush=True)
