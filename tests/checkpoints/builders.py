"""Tiny models written by fairseq and transformers themselves, with those libraries' outputs."""

import json
from argparse import Namespace

import numpy as np
import torch

from w2v_plugin.checkpoints import build_network
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.nn.layout import PackedAudio
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary

LETTERS = ("|", "A", "B", "C", "È")
ALPHABET = Vocabulary((*FAIRSEQ_SPECIALS, *LETTERS))
TOKENS = ("<pad>", "<s>", "</s>", "<unk>", *LETTERS)
CLIP = torch.randn(1, 3333, generator=torch.Generator().manual_seed(0)) * 0.7 + 0.3


def shaken(model):
    """Fresh norms are all ones and biases all zeros, which would hide a mix-up between them."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


@torch.no_grad()
def our_output(source, hidden=False):
    checkpoint = load_checkpoint(source)
    network = build_network(checkpoint, ALPHABET if hidden else None).eval()
    sizes = checkpoint.architecture
    audio = PackedAudio.from_padded(CLIP, None, sizes.hop, sizes.receptive_field)
    frames = checkpoint.architecture.frames(CLIP.shape[1])
    return (network.w2v_model(audio) if hidden else network(audio))[:, :frames]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_state(path, change):
    from fairseq.data import Dictionary

    with torch.serialization.safe_globals([Namespace, Dictionary]):
        state = torch.load(path, weights_only=True)
    change(state)
    torch.save(state, path)


def write_transformers(
    folder, head="Wav2Vec2ForCTC", kind="base", tokens=TOKENS, tokenizer=None, **settings
):
    import transformers

    model_class = getattr(transformers, head)
    large = kind == "large"
    defaults = {
        "conv_dim": (8, 8, 12),
        "conv_kernel": (10, 8, 4),
        "conv_stride": (5, 4, 4),
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 4,
        "feat_extract_norm": "layer" if large else "group",
        "do_stable_layer_norm": large,
        "conv_bias": large,
        "vocab_size": len(tokens),
    }
    torch.manual_seed(0)
    model = shaken(model_class(model_class.config_class(**{**defaults, **settings})))
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    transformers.Wav2Vec2Processor(
        transformers.Wav2Vec2FeatureExtractor(do_normalize=large),
        transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), **(tokenizer or {})),
    ).save_pretrained(folder)
    return model


def _encoder_settings(kind, settings):
    large = kind == "large"
    return {
        "conv_feature_layers": "[(8, 10, 5)] + [(8, 4, 2)] * 2 + [(12,4,4)]",
        "extractor_mode": "layer_norm" if large else "default",
        "layer_norm_first": large,
        "conv_bias": large,
        "encoder_embed_dim": 16,
        "encoder_ffn_embed_dim": 24,
        "encoder_layers": 2,
        "encoder_attention_heads": 2,
        "conv_pos": 8,
        "conv_pos_groups": 4,
        "final_dim": 8,
        **settings,
    }


def _plain(dataclass, **values):
    from omegaconf import OmegaConf

    return {**OmegaConf.to_container(OmegaConf.structured(dataclass), enum_to_str=True), **values}


def _state(model, cfg, task_state=None):
    return {
        "args": None,
        "cfg": {"criterion": None, "lr_scheduler": None, **cfg},
        "model": model.state_dict(),
        "optimizer_history": [{"lr_scheduler_state": {}, "num_updates": 1}],
        "task_state": task_state or {},
        "extra_state": {"train_iterator": {"epoch": 1}},
    }


def write_dictionary(folder, name="dict.ltr.txt", letters=LETTERS):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text("".join(f"{letter} 1\n" for letter in letters), encoding="utf-8")


def write_pretrained(path, kind="base", family="wav2vec2", **settings):
    """Returns fairseq's last hidden state for CLIP."""
    from fairseq.data import Dictionary
    from fairseq.models.hubert import HubertConfig, HubertModel
    from fairseq.models.wav2vec import Wav2Vec2Config, Wav2Vec2Model
    from fairseq.tasks.hubert_pretraining import HubertPretrainingConfig

    settings = _encoder_settings(kind, settings)
    task = {"data": "/gone/unlabelled", "normalize": kind == "large", "sample_rate": 16000}
    torch.manual_seed(0)
    if family == "hubert":
        config = HubertConfig(label_rate=50, **settings)
        model = shaken(HubertModel(config, HubertPretrainingConfig(), [Dictionary()]))
        saved = _plain(HubertConfig, _name=family, label_rate=50, **settings)
        task.update(_name="hubert_pretraining", label_rate=50, labels=["km"])
        state = _state(model, {"model": saved, "task": task}, {"dictionaries": [Dictionary()]})
        hidden = model.extract_features(CLIP)[0]
    else:
        settings = {"quantize_targets": True, "latent_vars": 4, **settings}
        model = shaken(Wav2Vec2Model(Wav2Vec2Config(**settings)))
        task.update(_name="audio_pretraining")
        state = _state(
            model, {"model": _plain(Wav2Vec2Config, _name=family, **settings), "task": task}
        )
        hidden = model.extract_features(CLIP, None)["x"]
    torch.save(state, path)
    return hidden.detach()


def write_finetuned(path, kind="base", family="wav2vec2", encoder=None, **settings):
    """Builds the model as stock fine-tuning does, and returns its logits for CLIP.

    The pre-trained file and the data folder are gone afterwards.
    """
    from fairseq.data import Dictionary
    from fairseq.models.hubert.hubert_asr import HubertCtc, HubertCtcConfig
    from fairseq.models.wav2vec.wav2vec2_asr import Wav2Vec2CtcConfig, Wav2VecCtc
    from omegaconf import OmegaConf

    pretrained = path.with_name("pretrained.pt")
    write_pretrained(pretrained, kind, family, **(encoder or {}))
    dictionary = Dictionary()
    for letter in LETTERS:
        dictionary.add_symbol(letter)
    shared = {"data": "/gone/labelled", "normalize": kind == "large"}
    if family == "hubert":
        model_class, values = HubertCtc, _plain(HubertCtcConfig, _name="hubert_ctc")
    else:
        model_class = Wav2VecCtc
        values = _plain(Wav2Vec2CtcConfig, _name="wav2vec_ctc", ddp_backend="legacy_ddp")
    config = OmegaConf.create({**values, **shared, **settings, "w2v_path": str(pretrained)})
    with torch.serialization.safe_globals([Dictionary]):
        model = shaken(model_class.build_model(config, Namespace(target_dictionary=dictionary)))
    pretrained.unlink()
    cfg = {
        "model": OmegaConf.to_container(config, enum_to_str=True),
        "task": {"labels": ["ltr"] if family == "hubert" else "ltr", **shared},
        "criterion": {"_name": "ctc", "post_process": "letter"},
    }
    torch.save(_state(model, cfg, {"target_dictionary": dictionary}), path)
    with torch.no_grad():
        output = model(source=CLIP, padding_mask=None)
        return model.get_logits(output).transpose(0, 1)


def make_old(path):
    """Rewrites a file as fairseq saved them in 2020, and torch before its zip format."""
    from fairseq.data import Dictionary
    from fairseq.logging.meters import AverageMeter, StopwatchMeter, TimeMeter

    def flat(cfg):
        values = {**cfg["task"], **cfg["model"], "task": "audio_pretraining", "stale_key": 3}
        values["arch"] = values.pop("_name")
        if values.get("w2v_args"):
            values.update(w2v_args=flat(values["w2v_args"]), remove_bpe="letter")
        for later in ("layer_type", "pos_conv_depth", "crop_seq_to_multiple"):
            values.pop(later, None)
        return Namespace(**values)

    with torch.serialization.safe_globals([Dictionary]):
        state = torch.load(path, weights_only=True)
    state["args"] = flat(state.pop("cfg"))
    del state["task_state"]
    state["extra_state"].update(
        best=np.float64(3.5),
        history=np.arange(3),
        train_meters={"loss": AverageMeter(), "wps": TimeMeter(), "wall": StopwatchMeter()},
    )
    weights = state["model"]
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    torch.save(state, path, _use_new_zipfile_serialization=False)
