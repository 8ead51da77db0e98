"""Word pieces as the alphabet of a run whose labels are letters.

At 12.5 frames a second, letters do not fit into the frames. `choose_pieces` keeps the starting
model's pieces or learns new ones, and a `Speller` turns lines of letters into them.

An alphabet for training has fairseq's four special symbols first. Its tokenizer has no normaliser,
so that the labels spell exactly the text, and a piece for every letter of the dictionary. A tag
such as [noise] is one piece, and keeps its case.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from operator import eq
from typing import Any, NamedTuple

import numpy as np
import regex
from anyascii import anyascii
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from w2v_plugin.errors import InputError, listed
from w2v_plugin.text.files import tidy
from w2v_plugin.text.vocabulary import (
    BYTE_PIECE,
    FAIRSEQ_SPECIALS,
    TAG,
    UNKNOWN,
    UNSPACED_SCRIPT,
    WORD_BOUNDARIES,
    Vocabulary,
    in_capitals,
    join_symbols,
    parse_tokenizer,
)

OWN = "own"  # as `task.pieces`, the starting model's

_BAR, _SPACE = WORD_BOUNDARIES["letter"], WORD_BOUNDARIES["sentencepiece"]
_SIZES = (128, 256, 512, 1024, 2048)  # small sets learn fastest from little speech
_ROOMY = 0.8  # the share of a clip's frames that its labels may need, with room to spare
_FEW_CLIPS = 0.04
_FEW_LETTERS = 0.005
# In characters. Without spaces, a sentence that is repeated would else become one piece.
_LONGEST_PIECE, _LONGEST_UNSPACED = 16, 4
_MOST_WORDS = 200_000  # whose pieces are remembered


class Transcripts(NamedTuple):
    """Some training clips: the symbols of each, and its number of frames."""

    lines: Sequence[Sequence[str]]
    frames: np.ndarray


class Speller:
    """Turns lines of labels into the pieces of their text, in the pieces' letter case.

    `alphabet` has the labels' symbols, which `post_process` joins.
    """

    def __init__(self, pieces: Vocabulary, alphabet: Collection[str], post_process: str) -> None:
        self.pieces, self.post_process = pieces, post_process
        self._recase = case_for(pieces, alphabet)
        self._words: dict[str, list[int]] = {}  # a look-up is many times as fast as the tokenizer

    def encode(self, lines: Iterable[Sequence[str]]) -> list[list[int]]:
        """Returns each line's outputs. Any thread may call it."""
        texts = [join_symbols(line, self.post_process).split() for line in lines]
        if len(known := self._words) > _MOST_WORDS:
            known = self._words = {}
        if new := list({word for words in texts for word in words if word not in known}):
            spellings = self.pieces.encode_all([f" {self._recase(word)}" for word in new])
            known.update(zip(new, spellings, strict=True))
        return [list(chain.from_iterable(map(known.__getitem__, words))) for words in texts]

    def count(self, lines: Iterable[Sequence[str]]) -> np.ndarray:
        """Returns (lines, 2): each line's number of pieces, and of those that repeat the last."""
        counts = [(len(ids), sum(map(eq, ids, ids[1:]))) for ids in self.encode(lines)]
        return np.array(counts, np.int64).reshape(-1, 2)


def case_for(pieces: Vocabulary, alphabet: Collection[str]) -> Callable[[str], str]:
    """Returns what puts a text of this alphabet into the case in which the pieces spell words.

    A text in both cases means its capitals, and stays as it is.
    """
    ours, theirs = ("".join(_untagged(symbols)) for symbols in (pieces.symbols, alphabet))
    if in_capitals(ours) and theirs.islower():
        recase = str.upper
    elif in_capitals(theirs) and not in_capitals(ours) and ours != ours.upper():
        recase = str.lower
    else:
        return str
    tags = regex.compile(r"(\L<tags>)", tags=[UNKNOWN, *filter(TAG.fullmatch, alphabet)])
    return lambda text: "".join(x if n % 2 else recase(x) for n, x in enumerate(tags.split(text)))


def _untagged(symbols: Iterable[str]) -> Iterable[str]:
    return (symbol for symbol in symbols if not TAG.fullmatch(symbol))


def choose_pieces(
    model: Vocabulary | None, dictionary: Vocabulary, clips: Transcripts, wanted: str | int | None
) -> tuple[Vocabulary, str]:
    """Returns the alphabet to train on, and a sentence on why. `wanted` is `OWN` or a number.

    The model's pieces are kept if they lack next to none of the text's letters, and leave about as
    many clips room to spare as learnt ones would.
    """

    def crowded(pieces: Vocabulary) -> float:
        return crowded_share(pieces, dictionary, clips)

    def learnt(pieces: Vocabulary, reason: str) -> tuple[Vocabulary, str]:
        return pieces, (
            f"training on {len(pieces) - len(FAIRSEQ_SPECIALS):,} word pieces that are learnt from "
            f"the text, as {reason}; {1 - crowded(pieces):.0%} of clips have frames to spare"
        )

    if isinstance(wanted, int):
        if wanted < (least := len(_units(dictionary))):
            raise InputError(
                f"task.pieces={wanted} is too few, as each letter and the space need a piece. "
                f"Give {least} or more."
            )
        return learnt(learn_pieces(clips.lines, dictionary, wanted), f"task.pieces is {wanted}")
    own, reason = None, "the model has none"
    if model and model.tokenizer:
        own, missing = own_pieces(model, dictionary), missing_letters(model, dictionary)
        kept = "training on the model's own word pieces"
        kept += f", with new ones for {listed(missing, len(missing), 20)}" if missing else ""
        if wanted == OWN:
            return own, kept
        kept += ", as they spell the text and fit the frames"
        if (share := _share_lacking(model, clips.lines)) > _FEW_LETTERS:
            own, reason = None, f"the model's own lack {share:.1%} of its letters"
        elif crowded(own) <= _FEW_CLIPS:
            return own, kept
    sets, shares = [], []
    for size in _SIZES:
        sets.append(learn_pieces(clips.lines, dictionary, size))
        shares.append(crowded(sets[-1]))
        if shares[-1] <= _FEW_CLIPS:
            break
    # Some clips fit no set, such as those with the wrong text. So the largest is the measure.
    best = next(n for n, share in enumerate(shares) if share <= shares[-1] + _FEW_CLIPS)
    if own:
        if (share := crowded(own)) <= shares[best] + _FEW_CLIPS:
            return own, kept
        reason = f"the model's own would crowd the frames of {share:.0%} of clips"
    return learnt(sets[best], reason)


def crowded_share(pieces: Vocabulary, dictionary: Vocabulary, clips: Transcripts) -> float:
    """Returns the share of clips whose pieces leave no frames to spare."""
    needed = Speller(pieces, dictionary.symbols, "letter").count(clips.lines).sum(1)
    return float(np.mean(needed > _ROOMY * clips.frames))


def _share_lacking(model: Vocabulary, lines: Iterable[Sequence[str]]) -> float:
    """Returns the share of the text's letters that have no piece in either case."""
    symbols = Counter(chain.from_iterable(lines))
    known = {symbol.lower() for symbol in model.symbols}
    letters = [(x.lower(), symbols[y]) for y in _untagged(symbols) for x in y if x.isalpha()]
    return sum(n for x, n in letters if x not in known) / max(sum(n for _, n in letters), 1)


def _units(dictionary: Vocabulary, recase: Callable[[str], str] = str) -> set[str]:
    """Returns what needs a piece: the space, the dictionary's tags and its other characters."""
    own = [tidy(symbol) for symbol in dictionary.symbols if symbol not in FAIRSEQ_SPECIALS]
    letters = recase("".join(_untagged(own)).replace(_BAR, ""))
    return {_SPACE, *letters, *filter(TAG.fullmatch, own)}


def missing_letters(pieces: Vocabulary, dictionary: Vocabulary) -> list[str]:
    """Returns the dictionary's letters and tags that have no piece."""
    return sorted(_units(dictionary, case_for(pieces, dictionary.symbols)) - pieces.ids.keys())


def own_pieces(model: Vocabulary, dictionary: Vocabulary) -> Vocabulary:
    """Returns a model's pieces as an alphabet for training, with the letters that they lack."""
    assert model.tokenizer is not None
    missing = missing_letters(model, dictionary)
    saved = json.loads(parse_tokenizer(model.tokenizer).to_str())["model"]
    return _alphabet(saved, [*model.symbols, *missing])


def learn_pieces(lines: Iterable[Sequence[str]], dictionary: Vocabulary, size: int) -> Vocabulary:
    """Returns the letters and their commonest merges (BPE), up to `size` pieces in all."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    units = sorted(_units(dictionary))
    letters, tags = list(_untagged(units)), list(filter(TAG.fullmatch, units))
    is_unspaced = 2 * len(UNSPACED_SCRIPT.findall("".join(letters))) > len(letters)
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(tags),
        min_frequency=2,
        show_progress=False,
        initial_alphabet=letters,
        max_token_length=1 + (_LONGEST_UNSPACED if is_unspaced else _LONGEST_PIECE),  # exclusive
    )
    known = set(_untagged(dictionary.label_ids))
    texts = (join_symbols([x if x in known else _BAR for x in line], "letter") for line in lines)
    tokenizer.train_from_iterator(texts, trainer)
    saved = json.loads(tokenizer.to_str())["model"]
    return _alphabet(saved, [*sorted(saved["vocab"], key=saved["vocab"].get), *tags])


def _alphabet(model: dict[str, Any], pieces: Iterable[str]) -> Vocabulary:
    """Returns an alphabet for training. `model` is that entry of a tokenizer.json."""
    symbols = tuple(dict.fromkeys([*FAIRSEQ_SPECIALS, *pieces]))
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    if model["type"] == "Unigram":
        scores = dict(model["vocab"])
        lowest = min(scores.values())
        model |= {"vocab": [(x, scores.get(x, lowest)) for x in symbols], "unk_id": ids[UNKNOWN]}
    else:
        merges = [pair for pair in model.get("merges", []) if {*pair, "".join(pair)} <= ids.keys()]
        model |= {"vocab": ids, "merges": merges, "unk_token": UNKNOWN}
    tokenizer = Tokenizer.from_str(json.dumps({"model": model}))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    plain = Vocabulary(symbols)
    unspoken = [symbol for symbol, index in ids.items() if not plain.is_spoken(index)]
    tokenizer.add_special_tokens([*unspoken, UNKNOWN])
    tags = (x for x in symbols if TAG.fullmatch(x) and not BYTE_PIECE.fullmatch(x))
    tokenizer.add_tokens([tag for tag in tags if tag not in (*unspoken, UNKNOWN)])
    return Vocabulary(symbols, 0, "sentencepiece", tokenizer.to_str())


def spell_pieces(old: Vocabulary, pieces: Collection[str]) -> list[list[int]]:
    """Returns the outputs of `old` that spell each of some other pieces, as nearly as they can.

    A letter that `old` lacks is put into the other case, or else transliterated.
    """
    recase = case_for(old, pieces)

    def nearest(letter: str) -> str:
        latin = anyascii(letter)
        ways = letter, letter.swapcase(), latin.lower(), latin.upper()
        return next((way for way in ways if all(x in old.ids for x in way)), "")

    return [old.encode_inside("".join(map(nearest, recase(piece)))) for piece in pieces]
