"""Training follows stock fairseq, and learns, in every mode."""

import pytest
import torch

from tests.plugin.helpers import (
    ALL_RANDOMNESS,
    NO_RANDOMNESS,
    OUR_NAMES,
    STOCK_RECIPES,
    all_finite,
    column,
    distance,
    on_xla,
)
from tests.support import BIN, execute, train, write_corpus


@pytest.fixture(scope="module")
def ten_clips(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("ten"), train=10)


@pytest.mark.parametrize("where", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
def test_twenty_updates_follow_stock_fairseq(ten_clips, pretrained, tmp_path, where, request):
    """The stock run is also the proof that other tasks are left as they were."""
    start = (
        train(ten_clips, pretrained["large"], tmp_path / "start").save_dir / "checkpoint_last.pt"
    )
    command = [
        BIN / "fairseq-hydra-train",
        "--user-dir",
        "w2v_plugin",
        "--config-dir",
        STOCK_RECIPES,
    ]
    command += ["--config-name", "vox_100h", f"task.data={ten_clips}", *NO_RANDOMNESS]
    command += [f"model.w2v_path={pretrained['large']}", f"checkpoint.finetune_from_model={start}"]
    command += ["common.fp16=false", "common.cpu=true", "common.log_interval=1"]
    command += ["distributed_training.distributed_world_size=1", "optimization.update_freq=[4]"]
    command += ["dataset.valid_subset=valid", "dataset.ignore_unused_valid_subsets=true"]
    command += ["dataset.num_workers=0", "optimization.max_update=20", "optimization.lr=[0.003]"]
    command += ["model.freeze_finetune_updates=3", "+optimizer.weight_decay=0.1"]
    command += ["optimization.clip_norm=60", "checkpoint.no_save=true"]
    stock = execute(command, tmp_path)
    if where == "xla":
        request.getfixturevalue("xla")
    ours = execute([*command, *OUR_NAMES, f"common.tpu={where == 'xla'}"], tmp_path)
    assert "task: AudioFinetuningTask" in stock.output and "plan:" not in stock.output
    assert column(stock, "loss")[-1] < column(stock, "loss")[0] / 2
    for key in ("loss", "gnorm", "lr"):
        assert column(ours, key) == pytest.approx(column(stock, key), rel=1e-3)
    for key in ("loss", "wer", "uer"):
        assert column(ours, key, "valid") == pytest.approx(column(stock, key, "valid"), rel=1e-3)


@pytest.mark.parametrize(
    "mode", ["eager", *(pytest.param(m, marks=pytest.mark.slow) for m in ("xla", "compiled"))]
)
def test_learns_ten_clips(ten_clips, pretrained, tmp_path, mode, request):
    if mode == "xla":
        request.getfixturevalue("xla")
    run = train(
        ten_clips,
        pretrained["base"],
        tmp_path,
        {"eager": "device=cpu", "xla": "device=tpu", "compiled": "model.compile=true"}[mode],
        "dataset.valid_subset=train",
        "dataset.validate_interval=1000",
        "dataset.max_tokens=200000",
        "model.mask_length=2",
        "model.freeze_finetune_updates=10",
        "optimization.max_update=300",
        "optimization.lr=[0.01]",
        "common.log_interval=50",
    )
    assert "all 10 outputs start from the seed" in run.output
    assert [line["cer"] for line in run.logged("train") if "cer" in line][-1] < 5


@pytest.mark.slow
def test_xla_compiles_a_few_times_in_a_whole_run(xla, corpus, pretrained, tmp_path):
    options = "device=tpu", "common.bf16=true", "optimization.max_update=30", *ALL_RANDOMNESS
    boards = f"common.tensorboard_logdir={tmp_path / 'boards'}"
    run = train(
        corpus, pretrained["large"], tmp_path, *options, "checkpoint.save_interval=1", boards
    )
    assert b"fallbacks" in next((tmp_path / "boards/train_inner").iterdir()).read_bytes()
    last = run.logged("train")[-1]
    assert "precision bf16" in run.output and last["epoch"] > 3
    assert last["compilations"] <= 8 and last["fallbacks"] == 0
    assert all(weight.dtype == torch.float32 for weight in run.state()["model"].values())


@pytest.mark.parametrize(
    "count,backend",
    [
        (8, "legacy_ddp"),
        pytest.param(1, "legacy_ddp", marks=pytest.mark.slow),
        pytest.param(8, "fully_sharded", marks=pytest.mark.slow),
    ],
)
def test_the_second_epoch_on_xla_compiles_nothing_and_never_falls_back(
    xla, pretrained, tmp_path, count, backend
):
    """fairseq's own base_100h recipe, with an unfreeze and accumulation."""
    data = write_corpus(tmp_path / "data", train=100)
    command = [
        BIN / "fairseq-hydra-train",
        "--user-dir",
        "w2v_plugin",
        "--config-dir",
        STOCK_RECIPES,
    ]
    command += ["--config-name", "base_100h", *OUR_NAMES, "common.tpu=true", f"task.data={data}"]
    command += ["distributed_training.distributed_world_size=8", "optimization.update_freq=[2]"]
    command += [f"distributed_training.ddp_backend={backend}", f"checkpoint.save_dir={tmp_path}"]
    command += [f"model.w2v_path={pretrained['base']}", "model.mask_channel_length=4"]
    command += ["model.freeze_finetune_updates=1", "dataset.valid_subset=valid"]
    command += ["dataset.max_tokens=32000", "optimization.max_epoch=3"]
    run = execute(command, tmp_path, **on_xla(count))
    assert (
        f"plan: device {count} x XLA" in run.output and "lacks fast fp16: using bf16" in run.output
    )
    assert ("[2] becomes [16]" in run.output) == (count == 1)
    first, *later = run.logged("train")
    assert first["num_updates"] > 3 and len(run.logged("valid")) == 3
    assert [(x["compilations"], x["fallbacks"]) for x in later] == [(first["compilations"], 0)] * 2


@pytest.mark.parametrize("where", ["cpu", "gpu"])
@pytest.mark.slow
def test_no_graph_break_with_masks_fp16_and_checkpointing(
    corpus, pretrained, tmp_path, where, request
):
    """Every region is compiled with fullgraph=True, so a graph break would end the run."""
    if where == "gpu":
        request.getfixturevalue("cuda")
    run = train(
        corpus,
        pretrained["base"],
        tmp_path,
        *ALL_RANDOMNESS,
        f"device={where}",
        "model.compile=true",
        "model.checkpoint_activations=true",
        "model.freeze_finetune_updates=2",
        "common.fp16=true",
        f"common.fp16_init_scale={2**18}",
        "optimization.max_update=28",
        env={"W2V_FORCE_PRECISION": 1},
    )
    assert "precision fp16" in run.output and "update 1 skipped: fp16 overflow" in run.output
    counts = column(run, "compilations", "train")
    assert len(counts) > 3 and counts[0] > 0 and set(counts[1:]) == {counts[0]}
    assert "loss" in run.logged("train_inner")[-1] and all_finite(run.state())
    start = torch.load(pretrained["base"], weights_only=True)["model"]
    for name in ("post_extract_proj.weight", "mask_emb", "encoder.layers.0.fc1.weight"):
        assert not torch.equal(run.state()["model"][f"w2v_encoder.w2v_model.{name}"], start[name])
    names = {name.removeprefix("w2v_encoder.w2v_model.") for name in run.state()["model"]}
    assert names - start.keys() == {"w2v_encoder.proj.weight", "w2v_encoder.proj.bias"}


def test_an_fp16_overflow_moves_nothing_and_lowers_the_scale(corpus, pretrained, tmp_path):
    options = "common.fp16=true", f"common.fp16_init_scale={2**24}", "optimization.max_update=3"
    force = {"env": {"W2V_FORCE_PRECISION": 1}}
    run = train(corpus, pretrained["base"], tmp_path / "fp16", *options, **force)
    still = train(corpus, pretrained["base"], tmp_path / "still", "optimization.lr=[1e-30]")
    assert column(run, "loss_scale") == pytest.approx([2**24, 2**23, 2**22], rel=1e-5)
    assert distance(run.state(), still.state()) < 1e-20


def announce_decoding():
    from w2v_plugin.corpus.split import Split

    audio = Split.audio
    Split.audio = lambda *x: print("decoding a clip", flush=True) or audio(*x)


def test_the_feature_cache_saves_decoding_and_changes_nothing(corpus, pretrained, tmp_path):
    options = "optimization.max_update=99", "optimization.max_epoch=3", *ALL_RANDOMNESS
    options += ("dataset.num_workers=0", "checkpoint.save_interval=3")
    cached, plain = (
        train(
            corpus,
            pretrained["base"],
            tmp_path / size,
            *options,
            f"task.feature_cache_gb={size}",
            prelude=announce_decoding,
        )
        for size in "10"
    )
    # The 7 validation clips are also read at the start.
    counts = [run.output.count("decoding a clip") - 7 for run in (cached, plain)]
    assert counts == [31, 3 * 31 + 7]  # and without the cache for the starting score
    assert distance(cached.state(), plain.state()) == 0
