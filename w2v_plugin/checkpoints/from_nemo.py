"""Reads a FastConformer CTC model, or a hybrid's CTC head, from a .nemo file without NeMo.

The file is a tar archive, plain or gzipped, of a configuration, the weights and a SentencePiece
model. Its members are read where they lie, and nothing is extracted.
"""

from __future__ import annotations

import gzip
import io
import lzma
import reprlib
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch
import yaml

from w2v_plugin.checkpoints import Checkpoint, checked_weights, drop_weights, output_size
from w2v_plugin.checkpoints.from_sentencepiece import read_sentencepiece, to_tokenizer
from w2v_plugin.checkpoints.pickles import fields, read_pickle
from w2v_plugin.encoders.conversion import ForeignConfig
from w2v_plugin.encoders.log_mel import FFT, HOP, RATE, WINDOW
from w2v_plugin.encoders.parakeet import ParakeetArchitecture, ParakeetConverter
from w2v_plugin.errors import InputError
from w2v_plugin.text.vocabulary import Vocabulary, piece_vocabulary

_CONFIG, _WEIGHTS = "model_config.yaml", "model_weights.ckpt"
_LARGEST_WEIGHTS, _LARGEST_OTHER = 16 * 10**9, 16 * 10**6  # bytes; Parakeet 1.1B has 4.3 GB

# The settings of NeMo's two modules. Each has its default there, and then the values that we run.
# The others are sizes, or change nothing in evaluation. A setting in neither list is refused.
_PREPROCESSOR: Mapping[str, tuple[Any, ...]] = {
    "sample_rate": (16000, RATE),
    "window_size": (0.02, WINDOW / RATE),
    "window_stride": (0.01, HOP / RATE),
    "n_window_size": (None, None),
    "n_window_stride": (None, None),
    "window": ("hann", "hann"),
    "normalize": ("per_feature", "per_feature"),
    "n_fft": (None, None, FFT),
    "preemph": (0.97, 0.97),
    "lowfreq": (0, 0),
    "highfreq": (None, None, RATE / 2),
    "log": (True, True),
    "log_zero_guard_type": ("add", "add"),
    "log_zero_guard_value": (2**-24, 2**-24),
    "frame_splicing": (1, 1),
    "exact_pad": (False, False),
    "pad_value": (0, 0),
    "mag_power": (2, 2),
    "mel_norm": ("slaney", "slaney"),
    "use_torchaudio": (False, False),
}
_PREPROCESSOR_OTHERS = """features dither pad_to rng nb_augmentation_prob nb_max_freq stft_conv
    stft_exact_pad"""
_ENCODER: Mapping[str, tuple[Any, ...]] = {
    "subsampling": ("striding", "dw_striding"),
    "subsampling_factor": (4, 8),
    "causal_downsampling": (False, False),
    "reduction": (None, None),
    "self_attention_model": ("rel_pos", "rel_pos"),
    "att_context_size": (None, None, [-1, -1], [[-1, -1]]),
    "att_context_style": ("regular", "regular"),
    "att_chunk_context_size": (None, None),
    "conv_norm_type": ("batch_norm", "batch_norm"),
    "conv_context_style": ("regular", "regular"),
}
_ENCODER_OTHERS = """feat_in n_layers d_model n_heads ff_expansion_factor conv_kernel_size xscaling
    subsampling_conv_channels subsampling_conv_chunking_factor use_bias untie_biases pos_emb_max_len
    reduction_position reduction_factor att_context_probs dropout dropout_pre_encoder dropout_emb
    dropout_att stochastic_depth_drop_prob stochastic_depth_mode stochastic_depth_start_layer
    global_tokens global_tokens_spacing global_attn_separate use_pytorch_sdpa
    use_pytorch_sdpa_backends sync_max_audio_length"""

_TRANSFORMERS_NAMES = {  # of parts of NeMo's names
    "pre_encode.conv.": "subsampling.layers.",
    "pre_encode.out.": "subsampling.linear.",
    "linear_q.": "q_proj.",
    "linear_k.": "k_proj.",
    "linear_v.": "v_proj.",
    "linear_out.": "o_proj.",
    "linear_pos.": "relative_k_proj.",
    "pos_bias_": "bias_",
    "batch_norm.": "norm.",
    "ctc_decoder.": "decoder.",
    "decoder.decoder_layers.0.": "ctc_head.",
}
_USUALLY_BIASED = ".feed_forward", ".self_attn.linear_", "wise_conv"


def from_nemo(path: Path) -> Checkpoint:
    """Returns the model in a .nemo file."""
    with _opened(path) as archive, tempfile.TemporaryFile() as inflated:
        config = _read_config(archive, path)
        architecture = _architecture(config)
        name = _section(config, "tokenizer").get("model_path", "tokenizer.model")
        pieces = _member(archive, name.removeprefix("nemo:"), path).read()
        member = _member(archive, _WEIGHTS, path)
        if not isinstance(
            archive.fileobj, io.BufferedReader
        ):  # each step back would inflate it anew
            shutil.copyfileobj(member, inflated)
            inflated.seek(0)
            member = inflated
        saved = fields(read_pickle(path, member=member))
    weights = ParakeetConverter(architecture).our_weights(_as_in_transformers(saved, config))
    weights = checked_weights(weights, architecture, None, path)
    vocabulary = _vocabulary(pieces, output_size(weights) or 0, path)
    return Checkpoint(architecture, weights, vocabulary, normalize=False, sample_rate=RATE)


def nemo_architecture(path: Path) -> ParakeetArchitecture:
    """Returns the architecture of the model in a .nemo file, from its configuration alone."""
    with _opened(path) as archive:
        return _architecture(_read_config(archive, path))


# The archive


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path) as archive:
            yield archive
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError):
        raise InputError(
            f"{path}: the file is no tar archive, or is damaged or cut short. "
            "Fetch it again; in a git clone, run `git lfs pull`."
        ) from None


def _member(archive: tarfile.TarFile, name: str, path: Path) -> IO[bytes]:
    """Opens the file of this name, whatever folder it is in."""
    name = PurePosixPath(name).name
    for entry in archive:
        if entry.isfile() and PurePosixPath(entry.name).name == name:
            if entry.size > (limit := _LARGEST_WEIGHTS if name == _WEIGHTS else _LARGEST_OTHER):
                raise InputError(
                    f"{path}: its {name} is over the limit of {limit:,} bytes. Fetch it again."
                )
            return archive.extractfile(entry) or io.BytesIO()
    raise InputError(f"{path}: it holds no {name}. Fetch it again, or save it with NeMo's save_to.")


# The configuration


def _read_config(archive: tarfile.TarFile, path: Path) -> ForeignConfig:
    member = _member(archive, _CONFIG, path)
    try:
        values = fields(yaml.safe_load(member))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())[:120]
        raise InputError(
            f"{path}: its {_CONFIG} is not plain YAML ({cause}). Fetch it again."
        ) from None
    return ForeignConfig(values, path)


def _section(config: ForeignConfig, name: str) -> ForeignConfig:
    return ForeignConfig(config.get(name, {}), config.where)


def _class_of(section: ForeignConfig) -> str:
    return section.get("_target_", "").rpartition(".")[2]


def _architecture(config: ForeignConfig) -> ParakeetArchitecture:
    """Returns the encoder's architecture, if we run the whole model as NeMo does."""
    head = _section(_section(config, "aux_ctc") if _is_hybrid(config) else config, "decoder")
    if _class_of(head) != "ConvASRDecoder":
        has = f"its decoder is {_class_of(head)}, and " if _class_of(head) else ""
        raise InputError(
            f"{config.where}: {has}it has no CTC head. Use a model with ctc or hybrid in its name."
        )
    if not head.get("add_blank", True):
        raise _refusal(config, "decoder.add_blank", False)
    if (kind := _section(config, "tokenizer").get("type", "").lower()) != "bpe":  # or unigram
        raise _refusal(config, "tokenizer.type", kind or None)

    encoder = _section(config, "encoder")
    dim, taps = encoder.get("d_model", 0), encoder.size("conv_kernel_size", 31)
    by_size = {"feat_out": (-1, -1, dim), "conv_context_size": (None, None, [taps // 2] * 2)}
    _check(config, "encoder", "ConformerEncoder", {**_ENCODER, **by_size}, _ENCODER_OTHERS)
    kind = "AudioToMelSpectrogramPreprocessor"
    _check(config, "preprocessor", kind, _PREPROCESSOR, _PREPROCESSOR_OTHERS)
    as_wide = encoder.get("subsampling_conv_channels", -1) == -1
    return config.architecture(
        ParakeetArchitecture,
        bands=_section(config, "preprocessor").size("features", 64),
        channels=dim if as_wide else encoder.size("subsampling_conv_channels", dim),
        dim=encoder.size("d_model", 0),
        ffn_dim=dim * encoder.size("ff_expansion_factor", 4),
        layers=encoder.size("n_layers", 0),
        heads=encoder.size("n_heads", 4),
        taps=taps,
        scales_input=bool(encoder.values.get("xscaling", True)),
    )


def _is_hybrid(config: ForeignConfig) -> bool:
    return bool(config.get("aux_ctc", {}))


def _check(
    config: ForeignConfig, name: str, kind: str, known: Mapping[str, tuple[Any, ...]], others: str
) -> None:
    """Refuses another class of module, or other settings. Null is a value: it turns things off."""
    section = _section(config, name)
    if _class_of(section) != kind:
        raise _refusal(config, f"{name}._target_", _class_of(section) or None)
    for key, (default, *runnable) in known.items():
        if (value := section.values.get(key, default)) not in runnable:
            raise _refusal(config, f"{name}.{key}", value)
    for key, value in section.values.items():
        if key not in (*known, *others.split(), "_target_"):
            raise _refusal(config, f"{name}.{key}", value)


def _refusal(config: ForeignConfig, key: str, value: object) -> InputError:
    shown = repr(value) if isinstance(value, str) else reprlib.repr(value)
    return InputError(
        f"{config.where}: a model with {key}={shown} is not supported. Use a FastConformer with "
        "full attention, the usual features and one SentencePiece tokenizer, such as "
        "nvidia/stt_en_fastconformer_ctc_large."
    )


# The weights and the alphabet


def _as_in_transformers(saved: dict[str, Any], config: ForeignConfig) -> dict[str, Any]:
    """Returns the weights under transformers' names, with zeros for biases that NeMo left out."""
    if _is_hybrid(config):
        saved = drop_weights(
            saved,
            lambda name: name.startswith(("decoder.", "joint.")),
            "only its CTC head is run, and not its transducer",
            config.where,
        )
    if not _section(config, "encoder").values.get("use_bias", True):
        saved = saved | {
            name.removesuffix("weight") + "bias": torch.zeros(value.shape[:1])
            for name, value in saved.items()
            if getattr(value, "ndim", 0) > 1 and "linear_pos" not in name
            if any(part in name for part in _USUALLY_BIASED)
        }
    weights = {}
    for name, value in saved.items():
        if not name.startswith("preprocessor."):  # its window and filters follow from its settings
            for theirs, renamed in _TRANSFORMERS_NAMES.items():
                name = name.replace(theirs, renamed)
            weights[name] = value
    return weights


def _vocabulary(content: bytes, outputs: int, path: Path) -> Vocabulary:
    """Returns the pieces of a SentencePiece model, and then the blank."""
    where = f"the tokenizer in {path}"
    tokenizer = to_tokenizer(read_sentencepiece(content, where), where)
    if outputs != (pieces := tokenizer.get_vocab_size()) + 1:
        raise InputError(
            f"{path}: its {pieces:,} pieces and a blank do not make its {outputs:,} outputs. "
            "Fetch or save the model again."
        )
    tokenizer.add_special_tokens(["<pad>" if tokenizer.token_to_id("<pad>") is None else "<blank>"])
    return piece_vocabulary(tokenizer.to_str(), outputs, blank=pieces)
