"""Reads a transformers model without transformers: its configuration, weights and alphabet.

transformers' CTC blank is the padding token, and fairseq's is `<s>`. A model that was converted
from fairseq and one that was trained in transformers can have the same config files, so where there
is doubt the blank is found by running the model.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from w2v_plugin.checkpoints import (
    NOT_FOR_CTC,
    Checkpoint,
    build_network,
    check_code,
    checked_weights,
    drop_weights,
    is_language_weight,
    no_such_language,
    output_size,
)
from w2v_plugin.checkpoints.hub import VOCABULARIES, ModelFolder, adapter_file
from w2v_plugin.checkpoints.pickles import fields, read_pickle
from w2v_plugin.encoders.conversion import Converter, ForeignConfig, unsupported
from w2v_plugin.encoders.families import FAMILIES, converter_for
from w2v_plugin.encoders.mms import MmsConverter
from w2v_plugin.errors import InputError
from w2v_plugin.text.vocabulary import (
    FAIRSEQ_SPECIALS,
    UNKNOWN,
    Vocabulary,
    choose_post_process,
    piece_vocabulary,
)

logger = logging.getLogger(__name__)

_OTHER_HEADS = ("Classification", "XVector")
_PRETRAINING_ONLY = ("quantizer.", "project_q.", "project_hid.")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SPECIAL_TOKENS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
    "word_delimiter_token": "|",
}
_PROBE_FRAMES = 100
_BLANK_MARGIN = 10  # another blank must be so many times as probable as the padding token


def from_transformers(
    folder: ModelFolder, blank: str | int | None, language: str | None, shared: bool
) -> Checkpoint:
    """Returns the model in a folder. The last arguments are those of `load_checkpoint`."""
    config, converter = read_config(folder)
    where = folder.where
    # transformers 5 nests these settings in the processor's file, and reads that first.
    values = fields(folder.json("processor_config.json").get("feature_extractor"))
    audio = ForeignConfig(values or folder.json("preprocessor_config.json"), where)
    normalize, rate = converter.read_normalize(audio), audio.size("sampling_rate", 16000)

    own: dict[str, Any] = {}
    has_languages = isinstance(converter, MmsConverter)
    if has_languages and not shared:
        language, own = _read_language(folder, converter, language)
    elif language is not None:
        raise InputError(
            f"{where}: it has no language adapters to choose {language} from. Leave the language "
            "out or, to train new ones, add model.new_adapters=true."
        )
    saved = _read_weights(folder)
    saved = drop_weights(saved, lambda name: name.startswith(_PRETRAINING_ONLY), NOT_FOR_CTC, where)
    weights = converter.our_weights(saved)
    if own:
        if not all(name in weights and weights[name].equal(x) for name, x in own.items()):
            logger.info("%s: the adapter file of %s replaces the model's own.", where, language)
        weights = {name: x for name, x in weights.items() if not is_language_weight(name)} | own
    weights = checked_weights(weights, converter.architecture, None, where)
    model = Checkpoint(converter.architecture, weights, None, normalize, rate, language=language)
    if has_languages and shared:
        return model
    return replace(model, vocabulary=_read_alphabet(folder, config, model, blank))


def read_config(folder: ModelFolder) -> tuple[ForeignConfig, Converter]:
    """Returns config.json, and the family's converter, which holds the architecture."""
    where = folder.where
    if folder("config.json") is None:
        raise InputError(
            f"{where}: it has no config.json, so it is no transformers model. "
            "If it holds a fairseq .pt file, download that and give its path."
        )
    config = ForeignConfig(folder.json("config.json"), f"{where}/config.json")
    kind = next((x.converter for x in FAMILIES.values() if x.converter.recognises(config)), None)
    if kind is None:
        name = config.get("model_type", "") or "without a model_type"
        raise unsupported(where, f"the architecture {name}")
    if config.values.get("auto_map"):
        raise unsupported(where, "a model that brings its own code (auto_map in config.json)")
    for name in config.get("architectures", [""]):
        if str(name).endswith(_OTHER_HEADS):
            raise unsupported(where, f"the architecture {name}")
    return config, kind(kind.read(config))


# The weights


def _read_language(
    folder: ModelFolder, converter: Converter, wanted: str | None
) -> tuple[str | None, dict[str, Any]]:
    """Returns the language, and its weights unless they are those in the model's large file."""
    where = folder.where
    usual = ForeignConfig(_read_tokenizer(folder), where).get("target_lang", "") or None
    known = [code for code, x in folder.json(VOCABULARIES).items() if isinstance(x, dict)]
    if wanted is None:
        if usual not in known:
            return usual, {}
        wanted = str(usual)  # the tokenizer's, which need not be the one in the large file
        if len(known) > 1:
            logger.warning(
                "%s: its adapters for %s are loaded. Choose among its %d languages with "
                "model.language or --language.",
                *(where, usual, len(known)),
            )
    if check_code(wanted) not in known:
        raise no_such_language(wanted, known, where)
    if path := folder(adapter_file(wanted)) or folder(adapter_file(wanted, "bin")):
        own = {converter.our_name(name): value for name, value in _read_tensors(path).items()}
        if not own or not all(map(is_language_weight, own)):
            raise InputError(f"{path}: it must hold adapters and an output layer. Fetch it again.")
        return wanted, own
    if wanted != usual:
        raise InputError(f"{where}: {adapter_file(wanted)} is missing. Fetch it into the folder.")
    return wanted, {}


def _read_weights(folder: ModelFolder) -> dict[str, Any]:
    for name in _WEIGHT_FILES:
        if path := folder(name):
            return _read_tensors(path)
        if index := folder(f"{name}.index.json"):
            weights = {}
            shards = fields(folder.json(index.name).get("weight_map")).values()
            for shard in sorted(set(map(str, shards))):
                if Path(shard).name != shard or (path := folder(shard)) is None:
                    raise InputError(
                        f"{index}: the shard {shard} is not beside it. Fetch the model again."
                    )
                weights.update(_read_tensors(path))
            return weights
    raise InputError(
        f"{folder.where}: it has neither {' nor '.join(_WEIGHT_FILES)}, whole or in shards. "
        "Fetch the model again, or save it with save_pretrained."
    )


def _read_tensors(path: Path) -> dict[str, Any]:
    if path.suffix != ".safetensors":
        return fields(read_pickle(path))
    try:
        return dict(load_file(path))
    except SafetensorError as error:
        raise InputError(
            f"{path}: the file is damaged or cut short ({error}). "
            "Fetch it again; in a git clone, run `git lfs pull`."
        ) from None


# The alphabet


def _read_alphabet(
    folder: ModelFolder, config: ForeignConfig, model: Checkpoint, wanted: object
) -> Vocabulary | None:
    """Returns the tokenizer's alphabet in our spelling. `wanted` is the user's blank, if any."""
    outputs, converter = output_size(model.weights), converter_for(model.architecture)
    if not outputs or (path := folder(converter.alphabet_file)) is None:
        return None
    tokenizer, where = _read_tokenizer(folder), folder.where
    if model.language:
        tokenizer["target_lang"] = model.language
    if is_fast := path.name == "tokenizer.json":  # transformers' "fast" kind of tokenizer
        tokenizer["word_delimiter_token"] = " "
    tokens, special = _tokens(folder, path, tokenizer, outputs), special_tokens(tokenizer)
    if is_fast and " " not in tokens and any(token.startswith("\u2581") for token in tokens):
        # transformers trains and decodes a model of pieces with its padding as the blank.
        blank = _stated_blank(config, converter, tokens, wanted, where)
        if blank is None:
            blank = _blank_candidates(tokens, config, where, special["<pad>"])[0]
        try:
            return piece_vocabulary(path.read_text("utf-8-sig"), outputs, blank)
        except ValueError as error:
            raise InputError(f"{path}: {error}. Fetch it again, or upgrade tokenizers.") from None

    phones = "Phoneme" in str(tokenizer.get("tokenizer_class"))
    renamed = {token: ours for ours, token in special.items() if isinstance(token, str)}
    if is_fast:  # its padding may be its blank, <s>, beside a <pad>
        renamed = {token: ours for token, ours in renamed.items() if token not in FAIRSEQ_SPECIALS}
    if "|" in tokens and "|" not in renamed and not phones:
        logger.warning("%s: its letter | is shown as ¦, as | separates words here.", where)
        renamed["|"] = "¦"
    if tokenizer.get("do_lower_case"):
        renamed = {**{token: token.lower() for token in tokens}, **renamed}
    symbols = [renamed.get(token, token) for token in tokens]

    if (blank := _stated_blank(config, converter, tokens, wanted, where)) is None:
        blank = _find_blank(model, tokens, _blank_candidates(symbols, config, where), where)
    if symbols[blank] not in ("<s>", "<pad>"):
        symbols[blank] = "<s>" if "<pad>" in symbols else "<pad>"
    symbols, post_process = _restore_word_marks(symbols)
    post_process = choose_post_process(symbols, "none" if phones else post_process)
    return Vocabulary(tuple(symbols), blank, post_process)


def _read_tokenizer(folder: ModelFolder) -> dict[str, Any]:
    return folder.json("special_tokens_map.json") | folder.json("tokenizer_config.json")


def special_tokens(tokenizer: dict[str, Any]) -> dict[str, Any]:
    """Returns what the tokenizer has for each of our special symbols."""
    tokens = {ours: tokenizer.get(key, ours) for key, ours in _SPECIAL_TOKENS.items()}
    return {ours: x.get("content") if isinstance(x, dict) else x for ours, x in tokens.items()}


def _tokens(folder: ModelFolder, path: Path, tokenizer: dict[str, Any], outputs: int) -> list[str]:
    """Returns the token of each output. Tokenizers often list a few more than the model has."""
    listed = folder.json(path.name)
    if path.name == "tokenizer.json":
        listed = _tokenizers_vocabulary(listed)
    elif isinstance(nested := listed.get(str(tokenizer.get("target_lang"))), dict):
        listed = nested
    added = folder.json("added_tokens.json")
    if not listed or not all(type(index) is int for index in (*listed.values(), *added.values())):
        raise InputError(
            f"{path}: it must map each token to a number. If it has an alphabet for each "
            "language, set target_lang in tokenizer_config.json, or choose one with model.language "
            "or --language."
        )
    tokens = {
        int(index): str(fields(entry).get("content"))
        for index, entry in fields(tokenizer.get("added_tokens_decoder")).items()
        if index.isdecimal()
    }
    tokens.update({index: token for token, index in (*added.items(), *listed.items())})
    if len(listed) > outputs or any(index not in tokens for index in range(outputs)):
        logger.warning(
            "%s lists %d tokens for a model with %d outputs. Check that it belongs to this model.",
            *(path, len(listed), outputs),
        )
    return [tokens.get(index, f"<unused{index}>") for index in range(outputs)]


def _tokenizers_vocabulary(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the tokens of a tokenizer.json, in which a unigram model lists them with scores."""
    listed = fields(saved.get("model")).get("vocab")
    try:
        if isinstance(listed, list):
            listed = {piece: index for index, (piece, _) in enumerate(listed)}
        return {**{x["content"]: x["id"] for x in saved.get("added_tokens", [])}, **fields(listed)}
    except (LookupError, TypeError, ValueError):
        return {}


def _restore_word_marks(symbols: list[str]) -> tuple[list[str], str | None]:
    """Undoes an export, in which phones and pieces carry their spaces in place of their marks."""
    spoken = [s for s in symbols if s not in (*FAIRSEQ_SPECIALS, "|", " ")]

    def each(change: dict[str, str], rest: Callable[[str], str]) -> list[str]:
        return [change.get(s, s if s in FAIRSEQ_SPECIALS else rest(s)) for s in symbols]

    if spoken and all(s.endswith(" ") for s in spoken):
        return each({"|": "<SIL>"}, str.rstrip), "silence" if "|" in symbols else "none"
    if any(s.endswith(" ") for s in spoken):
        if "|" in symbols:  # only this kind has a mark that stands alone
            return each({"|": "_EOW"}, lambda s: s.replace(" ", "_EOW")), "_EOW"
        return each({}, lambda s: s[:-1] if s.endswith(" ") else s + "@@"), "subword_nmt"
    if any(s.startswith(" ") for s in spoken):
        return each({"|": "\u2581"}, lambda s: s.replace(" ", "\u2581")), "sentencepiece"
    return [s.replace(" ", "|") for s in symbols], None


# The blank


def _stated_blank(
    config: ForeignConfig, converter: Converter, tokens: list[str], wanted: object, where: object
) -> int | None:
    """Returns the blank that the user or the configuration names, if either does."""
    if wanted is not None:
        return _named_blank(wanted, tokens, where)
    if not converter.names_its_blank:
        return None
    if (blank := config.get("blank_token_id", 0)) not in range(len(tokens)):
        raise config.wrong("blank_token_id", f"one of the {len(tokens)} outputs")
    return blank


def _named_blank(wanted: object, tokens: Sequence[str], where: object) -> int:
    """Returns the output that the user named, by its number or its token."""
    text = str(wanted)
    if text.isdecimal() and int(text) < len(tokens):
        return int(text)
    if text in tokens:
        return tokens.index(text)
    raise InputError(
        f"{where}: the blank {text!r} is none of its outputs. Give a number from 0 to "
        f"{len(tokens) - 1}, or a token such as {tokens[0]!r}."
    )


def _blank_candidates(
    symbols: list[str], config: ForeignConfig, where: object, token: str = "<pad>"
) -> list[int]:
    """Returns what may be the blank: the tokenizer's padding, then fairseq's and the config's."""
    stated = config.get("pad_token_id", 0)  # transformers trains with this one
    padding = symbols.index(token) if token in symbols else stated
    if not 0 <= padding < len(symbols):
        raise config.wrong("pad_token_id", f"one of the {len(symbols)} outputs")
    if padding != stated:
        logger.warning(
            "%s: the tokenizer's blank is %d and config.json's is %d.", where, padding, stated
        )
    others = (n for n in (0, stated) if 0 <= n < len(symbols) and symbols[n] in FAIRSEQ_SPECIALS)
    return [padding, *(n for n in others if symbols[n] != UNKNOWN)]


def _find_blank(
    model: Checkpoint, tokens: Sequence[str], candidates: Sequence[int], where: object
) -> int:
    """Returns the first candidate, unless the model clearly prefers another.

    No label holds a special token, so a trained model gives weight only to the one that is blank.
    """
    stated, *others = dict.fromkeys(candidates)
    if not others:
        return stated
    shares = _mean_probabilities(replace(model, vocabulary=Vocabulary(tuple(tokens))))
    rival = max(others, key=shares.__getitem__)
    blank = (
        rival if shares[rival] > max(_BLANK_MARGIN * shares[stated], 1 / len(tokens)) else stated
    )
    logger.log(
        logging.INFO if blank == stated else logging.WARNING,
        "%s: the blank is output %d, %s. Without speech the model gives its padding token %s "
        "%.1f%% and %s %.1f%%. To choose another, give its number as model.blank or --blank.",
        *(where, blank, tokens[blank], tokens[stated], 100 * shares[stated]),
        *(tokens[rival], 100 * shares[rival]),
    )
    return blank


@torch.no_grad()
def _mean_probabilities(model: Checkpoint) -> list[float]:
    """Returns each output's mean probability on bursts of noise."""
    sizes = model.architecture
    with torch.random.fork_rng([]):  # building draws from the run's seed
        network = build_network(model).eval()
    samples = sizes.receptive_field + (_PROBE_FRAMES - 1) * sizes.hop
    noise = torch.randn(samples, generator=torch.Generator().manual_seed(0))
    loudness = torch.linspace(0, 4 * torch.pi, samples).sin().clamp(min=0.01)
    logits, _ = network.on_padded((noise * loudness)[None], None)
    return logits[0].softmax(-1).mean(0).tolist()
