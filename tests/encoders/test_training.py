"""Each family through the real command. Ranks are gloo processes; XLA runs on the CPU."""

import functools
import math
import re
import shutil

import pytest
import torch

from benchmarks import hlo
from tests.encoders.models import KINDS, Theirs
from tests.encoders.test_files import assert_close, babble
from tests.export.test_write import export
from tests.plugin.helpers import ALL_RANDOMNESS, NO_RANDOMNESS, all_finite, column, distance, on_xla
from tests.plugin.test_captured import DROPOUTS, announce_tracing, collectives
from tests.plugin.test_resume import KEEP_EACH, SHARDED, stopped_copy
from tests.support import train
from w2v_plugin import Regularisation, load_model
from w2v_plugin.checkpoints.load import Changes, load_checkpoint, read_architecture
from w2v_plugin.cli.main import main
from w2v_plugin.errors import InputError

slow = pytest.mark.slow
RECIPES = {kind: kind.removesuffix("_adapter") for kind in KINDS}
# Four batches an update on any number of devices. A large epsilon keeps Adam from magnifying
# the rounding of gradients that should be zero.
SAME_UPDATES = (
    *NO_RANDOMNESS,
    "task.max_shapes=1",
    "dataset.max_tokens=32000",
    "distributed_training.distributed_world_size=4",
    "optimizer.adam_eps=0.01",
    "optimization.lr=[0.002]",
    "model.new_weights_lr=0.005",
)
MODES = {
    "ddp": ((), {"ranks": 2}),
    "fsdp": ((SHARDED,), {"ranks": 2}),
    "compiled": (("model.compile=true",), {}),
    "xla": (("device=tpu",), on_xla(4)),
}
# One of each family. w2v-BERT's two between them have frozen layers, and none.
VARIANTS = {
    "w2v_bert": ("model.freeze_layers=1",),
    "w2v_bert_adapter": (),
    "mms": (),
    "omnilingual": (),
    "wavlm_base": (),
    "parakeet": ("model.checkpoint_activations=true",),
    "granite": ("model.freeze_layers=1",),
}


def moved(run, folder):
    """The largest change of each weight that the first model has too, outside the output layer."""
    start, end = (load_checkpoint(x).weights for x in (folder, run.save_dir / "checkpoint_last.pt"))
    shared = (name for name in end if name in start and end[name].shape == start[name].shape)
    shared = (name for name in shared if not name.startswith("proj."))
    return {name: (end[name] - start[name]).abs().max().item() for name in shared}


def with_state(run):
    return {*run.state()["last_optimizer_state"]["state"]}


@pytest.mark.parametrize(
    "kind", [k if k == "w2v_bert_adapter" else pytest.param(k, marks=slow) for k in KINDS]
)
def test_its_recipe_trains_resumes_and_exports(corpus, folder_of, kind, tmp_path):
    options = *ALL_RANDOMNESS, *KEEP_EACH, "optimization.lr=[0.003]", "dataset.max_tokens=32000"
    options += "optimization.update_freq=[1]", "model.freeze_finetune_updates=1"
    options += ("dataset.validate_after_updates=0",)  # no interval is saved before it
    whole = train(corpus, folder_of(kind), tmp_path / "whole", *options, recipe=RECIPES[kind])
    folder = stopped_copy(whole, "checkpoint_1_2.pt", tmp_path / "resumed")
    resumed = train(corpus, folder_of(kind), folder, *options, recipe=RECIPES[kind])
    assert column(resumed, "num_updates") == [3, 4]
    assert distance(resumed.state(), whole.state()) == 0
    changes = moved(whole, folder_of(kind))
    still = {name for name, change in changes.items() if not change}
    frozen = r"^(?!.*adapter_layer)" if kind == "mms" else "feature_extractor|running_"
    assert still == {name for name in changes if re.search(frozen, name)}
    assert export(folder / "checkpoint_last.pt", tmp_path / "out", "transformers") == 0
    logits = load_model(folder / "checkpoint_last.pt")(torch.from_numpy(babble(9))[None])[0][0]
    assert_close(logits, Theirs(tmp_path / "out").logits(babble(9)))


@pytest.fixture(scope="module")
def eager(corpus, folder_of, tmp_path_factory):
    def run(kind):
        folder = tmp_path_factory.mktemp("eager")
        return train(corpus, folder_of(kind), folder, *SAME_UPDATES, *VARIANTS[kind])

    return functools.cache(run)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", VARIANTS)
@slow
def test_every_mode_equals_eager(corpus, folder_of, eager, kind, mode, tmp_path, request):
    """Every region is compiled with fullgraph=True, so a graph break would end the run."""
    if mode == "xla":
        request.getfixturevalue("xla")
    overrides, options = MODES[mode]
    run = train(
        corpus, folder_of(kind), tmp_path, *SAME_UPDATES, *VARIANTS[kind], *overrides, **options
    )
    for key, tag in (("loss", "train_inner"), ("gnorm", "train_inner"), ("loss", "valid")):
        assert column(run, key, tag) == pytest.approx(column(eager(kind), key, tag), rel=1e-3)
    assert distance(run.state(), eager(kind).state()) < 5e-5
    assert max(moved(run, folder_of(kind)).values()) > 1e-3


@pytest.mark.parametrize("kind,recompute", [*((k, False) for k in VARIANTS), ("w2v_bert", True)])
@slow
def test_xla_replays_one_graph_that_only_sums_fp32(
    xla, corpus, folder_of, kind, recompute, tmp_path
):
    options = "device=tpu", "common.bf16=true", *ALL_RANDOMNESS, *DROPOUTS, *VARIANTS[kind]
    options += (f"model.checkpoint_activations={recompute}",)
    options += "distributed_training.distributed_world_size=4", "dataset.max_tokens=32000"
    options += "optimization.max_update=12", "checkpoint.save_interval=1"
    where = on_xla(4, hlo.dump_flags(tmp_path / "dump"))
    run = train(corpus, folder_of(kind), tmp_path, *options, prelude=announce_tracing, **where)
    first, *later = ((x["compilations"], x["fallbacks"]) for x in run.logged("train"))
    assert set(later) == {(first[0], 0)} and all_finite(run.state())
    assert run.output.count("tracing the") == 2  # for training, and for validation
    programs = hlo.programs(tmp_path / "dump")
    assert {(x.kind, *set(x.types)) for x in collectives(programs)} == {("all-reduce", "f32")}
    wide = (x for x in hlo.instructions(max(programs, key=len)) if {"s64", "f64"} & set(x.types))
    assert max(math.prod(x.sizes) for x in wide) < 64  # a TPU emulates these types


@slow
def test_w2v_berts_recipe_recomputes_on_xla_to_the_same_weights(xla, corpus, folder_of, tmp_path):
    options = *SAME_UPDATES, "device=tpu", "common.bf16=false", "optimization.update_freq=[1]"
    options += ("model.conv_dropout=0.1",)
    first, where = folder_of("w2v_bert"), {"recipe": "w2v_bert", **on_xla(4)}
    run = train(corpus, first, tmp_path / "a", *options, **where)
    kept = train(
        corpus, first, tmp_path / "b", *options, "model.checkpoint_activations=false", **where
    )
    recomputes = [x.state()["cfg"]["model"]["checkpoint_activations"] for x in (run, kept)]
    assert recomputes == [True, False]
    assert distance(run.state(), kept.state()) < 1e-6 and max(moved(run, first).values()) > 1e-4


@pytest.mark.parametrize("kind", VARIANTS)
@pytest.mark.parametrize("compiled", [False, True])
@slow
def test_it_trains_on_a_gpu(cuda, corpus, folder_of, kind, compiled, tmp_path):
    options = "device=gpu", "common.bf16=true", f"model.compile={compiled}", *ALL_RANDOMNESS
    run = train(corpus, folder_of(kind), tmp_path, *options, *VARIANTS[kind])
    assert all_finite(run.state()) and max(moved(run, folder_of(kind)).values()) > 0


@pytest.mark.parametrize(
    "kind", ["xls_r", *(pytest.param(k, marks=slow) for k in ("w2v_bert", "wavlm_base"))]
)
def test_kept_and_frozen_layers_and_the_new_weights_rate(corpus, folder_of, kind, tmp_path):
    """Adam's first step moves a weight by its learning rate."""
    options = "model.keep_layers=2", "model.freeze_layers=1", "model.new_weights_lr=0.02"
    options += *NO_RANDOMNESS, "optimization.lr=[0.001]", "optimization.max_update=1"
    options += ("lr_scheduler._name=fixed",)
    run = train(corpus, folder_of(kind), tmp_path, *options)
    assert "keeps 2 of its 3 layers" in run.output
    changes = moved(run, folder_of(kind))
    trained = {name for name in changes if ".layers.1." in name}
    trained |= {name for name in changes if "encoder.layer_norm" in name and kind == "xls_r"}
    assert not any(changes[name] for name in changes.keys() - trained)
    assert max(changes.values()) == pytest.approx(0.001, rel=1e-2)
    assert len(with_state(run)) == len(trained) + 2
    start, end = load_model(folder_of(kind), "abcde|"), load_model(tmp_path / "checkpoint_last.pt")
    step = end.w2v_encoder.proj.bias - start.w2v_encoder.proj.bias
    assert step.abs().max().item() == pytest.approx(0.02, rel=1e-2)
    assert len(end.w2v_encoder.layers) == 2
    other = train(corpus, folder_of(kind), tmp_path, "model.keep_layers=3", check=False)
    assert other.status and "model.keep_layers" in other.output.partition("error:")[2]


@pytest.mark.parametrize("kind", KINDS)
def test_the_backward_pass_ends_above_the_frozen_layers(folder_of, kind):
    """Granite's output layer, which is trained, also acts beneath these."""
    frozen, outputs = read_architecture(folder_of(kind)).layers - 1, []
    model = load_model(folder_of(kind), None, Regularisation(freeze_layers=frozen)).train()
    for layer in model.w2v_encoder.layers:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output.requires_grad))
    with torch.autocast("cpu", torch.bfloat16):
        logits, _ = model(torch.from_numpy(babble(3))[None])
    logits.sum().backward()
    assert outputs == [*[False] * frozen, True]
    assert [n for n, x in model.named_parameters() if x.requires_grad and x.grad is None] == []


def test_a_layer_at_another_frame_rate_cannot_be_tapped(folder_of):
    encoder = load_model(folder_of("granite")).w2v_encoder.w2v_model
    with pytest.raises(InputError, match="Layer 1 has more frames"), encoder.tapping([2, 1]):
        pass


def test_letters_for_a_model_of_pieces_are_warned_of(folder_of, caplog):
    load_model(folder_of("parakeet"), "abc|")
    assert "too few frames for the letters" in caplog.text


def test_granite_keeps_all_its_layers(folder_of):
    with pytest.raises(InputError, match=r"set model\.freeze_layers"):
        Changes(keep_layers=4).apply(load_checkpoint(folder_of("granite")), "granite")


@pytest.mark.parametrize("kind", ["mms", pytest.param("xls_r", marks=slow)])
def test_a_new_language_is_a_small_file_that_transformers_loads(corpus, folder_of, kind, tmp_path):
    options = "model.new_adapters=true", "model.language=ton", "optimization.lr=[0.01]"
    run = train(corpus, folder_of(kind), tmp_path, *options, recipe="mms")
    assert len(with_state(run)) == 3 * 6 + 2
    assert all("adapter" in name for name, change in moved(run, folder_of(kind)).items() if change)
    assert export(tmp_path / "checkpoint_last.pt", tmp_path / "small", "mms-adapter") == 0
    assert {x.name for x in (tmp_path / "small").iterdir()} == {
        "adapter.ton.safetensors",
        "vocab.json",
    }
    home = shutil.copytree(folder_of(kind), tmp_path / "home")
    shutil.copy(tmp_path / "small/adapter.ton.safetensors", home)
    theirs = Theirs(home)
    width = {} if kind == "mms" else {"adapter_attn_dim": 16}
    theirs.model = type(theirs.model).from_pretrained(home, target_lang="ton", **width).eval()
    logits = load_model(tmp_path / "checkpoint_last.pt")(torch.from_numpy(babble(9))[None])[0][0]
    assert_close(logits, theirs.logits(babble(9)))


@slow
def test_adapters_on_a_trained_encoder_are_no_file_of_their_own(
    corpus, folder_of, tmp_path, capsys
):
    run = train(corpus, folder_of("mms"), tmp_path, "model.adapters_only=false")
    assert moved(run, folder_of("mms"))["w2v_model.encoder.layers.0.fc1.weight"]
    assert export(tmp_path / "checkpoint_last.pt", tmp_path / "small", "mms-adapter") == 1
    assert "its encoder was trained" in capsys.readouterr().err


@slow
def test_w2v_bert_gets_a_new_adapter(corpus, folder_of, tmp_path):
    options = "model.add_adapter=true", "model.adapters_only=true"
    run = train(corpus, folder_of("w2v_bert"), tmp_path, *options, recipe="w2v_bert")
    assert not any(moved(run, folder_of("w2v_bert")).values()) and len(with_state(run)) > 10
    assert export(tmp_path / "checkpoint_last.pt", tmp_path / "out", "transformers") == 0
    assert Theirs(tmp_path / "out").model.config.add_adapter


@pytest.mark.parametrize("kind", [*KINDS, "xls_r"])
def test_w2v_train_picks_the_familys_recipe(corpus, folder_of, kind, capsys):
    extra = ["model.new_adapters=true"] * (kind == "xls_r")
    extra.append("lr_scheduler.final_lr_scale=0.1")  # which no plan has
    assert main(["train", str(corpus), *extra, "--model", str(folder_of(kind)), "--dry-run"]) == 0
    # The tiny large WavLM has a width that counts as base.
    expected = {**RECIPES, "xls_r": "mms", "wavlm_large": "wavlm_base"}[kind]
    assert f"--config-name {expected} " in capsys.readouterr().out


def test_a_whole_mms_encoder_does_not_get_the_adapters_rate(corpus, folder_of, capsys):
    options = "model.adapters_only=false", "--model", str(folder_of("mms")), "--dry-run"
    assert main(["train", str(corpus), *options]) == 0
    assert "[0.001]" not in capsys.readouterr().out
    assert main(["train", str(corpus), *options[1:]]) == 0
    assert "optimization.lr=[0.001]" in capsys.readouterr().out
