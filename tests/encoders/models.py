"""A tiny model of each family, written and run by transformers."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.checkpoints.builders import shaken

TOKENS = ("<pad>", "<s>", "</s>", "<unk>", "|", *"abcde")
TURKISH = ("<pad>", "<s>", "</s>", "<unk>", "|", *"açğ")
PIECES = ("<s>", "<pad>", "</s>", "<unk>", " ", *"xedcba日本")  # Omnilingual's blank is <s>
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
_WAVE = {"conv_dim": (16,) * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
_LARGE = {**_WAVE, "feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
_BUCKETS = {"num_buckets": 16, "max_bucket_distance": 20}  # so that short clips reach the last
_BAND = {"left_max_position_embeddings": 12, "right_max_position_embeddings": 3}
_BLOCKS = {"num_hidden_layers": 6, "context_size": 6, "max_position_embeddings": 8}
_KINDS = {
    "w2v_bert": ("Wav2Vec2BertForCTC", _BAND),
    "w2v_bert_adapter": ("Wav2Vec2BertForCTC", {**_BAND, "add_adapter": True}),
    "mms": ("Wav2Vec2ForCTC", {**_LARGE, "adapter_attn_dim": 4}),
    "omnilingual": ("OmniASRForCTC", _WAVE),
    "wavlm_base": ("WavLMForCTC", {**_WAVE, **_BUCKETS}),
    "wavlm_large": ("WavLMForCTC", {**_LARGE, **_BUCKETS}),
    "parakeet": ("ParakeetForCTC", {"subsampling_conv_channels": 8, "num_key_value_heads": 2}),
    "granite": ("GraniteSpeech5ForCTC", _BLOCKS),
    "xls_r": ("Wav2Vec2ForCTC", _LARGE),
}
KINDS = tuple(_KINDS)[:-1]
_MERGES = [("▁", "a"), ("b", "c"), ("▁a", "b"), ("d", "e"), ("▁", "c")]
_SPELLING = ("▁", *"abcde", *map("".join, _MERGES))
WORD_PIECES = {  # Parakeet's blank is <pad>, and Granite's <unk>
    "parakeet": ("<unk>", *_SPELLING, "<pad>"),
    "granite": ("<unk>", "<pad>", *_SPELLING),
}


def write(folder, kind, **changes):
    """Every weight is shaken, so that no bias, table or adapter is too small to matter."""
    head, own = _KINDS[kind]
    if not hasattr(transformers, head):
        pytest.skip(f"needs a transformers that has {head}")
    if kind == "parakeet" and not hasattr(transformers, "GraniteSpeech5ForCTC"):
        pytest.skip("needs a transformers whose Parakeet features take no librosa")
    model_class, settings = getattr(transformers, head), {**_SIZES, **own, **changes}
    if kind == "omnilingual":
        settings = {"audio_config": settings, "vocab_size": len(PIECES)}
    elif pieces := WORD_PIECES.get(kind):
        settings |= {"vocab_size": len(pieces)} if kind == "granite" else {}
        blank = 0 if kind == "granite" else len(pieces) - 1
        settings = {"encoder_config": settings, "vocab_size": len(pieces), "pad_token_id": blank}
    else:
        settings["vocab_size"] = len(TOKENS)
    torch.manual_seed(0)
    model = shaken(model_class(model_class.config_class(**settings)))
    if kind.startswith("wavlm"):
        torch.nn.init.normal_(model.wavlm.encoder.layers[0].attention.rel_attn_embed.weight)
    for norm in (x for x in model.modules() if isinstance(x, torch.nn.BatchNorm1d)):
        norm.running_mean.normal_(0, 0.3)
        norm.running_var.uniform_(0.2, 2)
    model.save_pretrained(folder)
    _processor(folder, kind).save_pretrained(folder)
    if kind == "mms":
        _write_languages(folder, model)
    return folder


def _numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def _processor(folder, kind):
    if kind in WORD_PIECES:
        whole = Tokenizer(models.BPE(_numbered(WORD_PIECES[kind]), _MERGES, unk_token="<unk>"))
        whole.pre_tokenizer, whole.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        marks = {"pad_token": "<unk>" if kind == "granite" else "<pad>", "unk_token": "<unk>"}
        tokenizer = transformers.ParakeetTokenizer(tokenizer_object=whole, **marks)
        name = _KINDS[kind][0].removesuffix("ForCTC")
        extractor = getattr(transformers, f"{name}FeatureExtractor")()
        return getattr(transformers, f"{name}Processor")(extractor, tokenizer)
    if kind == "omnilingual":
        whole = Tokenizer(models.BPE(_numbered(PIECES), [], unk_token="<unk>"))
        whole.decoder = decoders.Fuse()
        marks = {"pad_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        tokenizer = transformers.ParakeetTokenizer(tokenizer_object=whole, **marks)
        return transformers.OmniASRCTCProcessor(transformers.OmniASRFeatureExtractor(), tokenizer)
    alphabet, language = _numbered(TOKENS), {}
    if kind == "mms":
        alphabet, language = {"eng": alphabet, "tur": _numbered(TURKISH)}, {"target_lang": "eng"}
    (folder / "vocab.json").write_text(json.dumps(alphabet))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), **language)
    if kind.startswith("w2v_bert"):
        extractor = transformers.SeamlessM4TFeatureExtractor()
        return transformers.Wav2Vec2BertProcessor(extractor, tokenizer)
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=kind != "wavlm_base")
    return transformers.Wav2Vec2Processor(extractor, tokenizer)


def _write_languages(folder, model):
    english = {name: weight.detach() for name, weight in model._get_adapters().items()}
    save_file(english, folder / "adapter.eng.safetensors")
    turkish = {
        name: 0.3 * torch.randn_like(weight[: len(TURKISH)] if "lm_head" in name else weight)
        for name, weight in english.items()
    }
    save_file(turkish, folder / "adapter.tur.safetensors")


class Theirs:
    """A folder as transformers runs it, one clip at a time."""

    def __init__(self, folder, language=None):
        self.model = transformers.AutoModelForCTC.from_pretrained(folder).eval()
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        if language:
            self.model.load_adapter(language)
            self.processor.tokenizer.set_target_lang(language)

    def logits(self, clip):
        extractor = self.processor.feature_extractor
        inputs = extractor(np.asarray(clip), sampling_rate=16000, return_tensors="pt")
        if type(extractor) is transformers.Wav2Vec2FeatureExtractor and extractor.do_normalize:
            # The makers' epsilon is 1e-5. transformers' 1e-7 makes a faint clip louder.
            inputs["input_values"] = F.layer_norm(torch.as_tensor(clip)[None], (len(clip),))
        if "input_features" in inputs:  # it pads an odd number of windows with a masked frame
            inputs = {"input_features": inputs.input_features[inputs.attention_mask.bool()][None]}
        return self.model(**inputs).logits[0]

    def text(self, clip):
        return " ".join(self.processor.decode(self.logits(clip).argmax(-1)).split())
