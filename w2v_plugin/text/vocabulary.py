"""A model's output symbols, and how a sequence of them becomes text.

Symbols are letters, word pieces, phones or words. The rule that joins them is fairseq's
`post_process`. Files often lack it or state it wrongly, so it can be inferred from the symbols.
Word pieces may come with their tokenizer, which cuts a text into them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby
from unicodedata import normalize

import regex
from tokenizers import Tokenizer

from w2v_plugin.errors import InputError
from w2v_plugin.text.files import tidy

FAIRSEQ_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
UNKNOWN = "<unk>"
_UNSPOKEN = frozenset(FAIRSEQ_SPECIALS) - {UNKNOWN}

# fairseq's names for `criterion.post_process`, by the mark that they put between or inside words.
WORD_BOUNDARIES = {"letter": "|", "wordpiece": "_", "sentencepiece": "\u2581", "_EOW": "_EOW"}
CONTINUATIONS = {"subword_nmt": "@@", "@@ ": "@@", "@@": "@@"}
SPACED = ("silence", "none")  # each symbol stands apart: phones, or whole words
POST_PROCESSES = (*WORD_BOUNDARIES, *CONTINUATIONS, *SPACED)
_BAR, _PIECE = WORD_BOUNDARIES["letter"], WORD_BOUNDARIES["sentencepiece"]

WORDS = "wrd"  # the kind of label file that holds plain text
PHONE_KINDS = ("phn", "phone", "phones", "phonemes", "ipa")

TAG = regex.compile(r"<.+>|\[.+\]")  # such as <unk> or [noise]
TAG_IN_TEXT = regex.compile(r"<[^<>\s]+>|\[[^][\s]+\]")
UNSPACED_SCRIPT = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Yi}]"
)
BYTE_PIECE = regex.compile(r"<0x[0-9A-F]{2}>")  # a byte of a letter that has no piece
_CONTROL_TOKEN = regex.compile(r"<\|.+\|>")  # such as <|nospeech|>
_CLUSTER = regex.compile(r"\X")  # one letter with its marks
_LONGEST_DECOMPOSITION = 4  # characters


@dataclass(frozen=True)
class Vocabulary:
    """Symbols in the order of the output layer's rows.

    `tokenizer` is the text of a tokenizer.json, whose ids are those rows. Only pieces have one.
    """

    symbols: tuple[str, ...]
    blank: int = 0
    post_process: str = "letter"
    tokenizer: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.post_process not in POST_PROCESSES:
            raise InputError(
                f"post_process {self.post_process!r} is unknown. "
                f"Choose one of: {', '.join(POST_PROCESSES)}."
            )

    def __len__(self) -> int:
        return len(self.symbols)

    @cached_property
    def ids(self) -> dict[str, int]:
        """Each symbol's index. Of a symbol that is there twice, labels mean the later."""
        return {symbol: index for index, symbol in enumerate(self.symbols)}

    @cached_property
    def label_ids(self) -> dict[str, int]:
        """As `ids`, with the symbols composed as those of a label file are when it is read."""
        return {tidy(symbol): index for index, symbol in enumerate(self.symbols)}

    @property
    def bar(self) -> int | None:
        """The index of the `|` that stands between words, if there is one."""
        return self.symbols.index(_BAR) if _BAR in self.symbols else None

    def scored(self, text: str) -> str:
        """Returns a text as it is scored: respelt, and without the bars between phones."""
        if self.post_process in SPACED:
            text = " ".join(word for word in text.split() if word != _BAR)
        return self.respell(text)

    def is_spoken(self, index: int) -> bool:
        """Whether a text shows this symbol, unlike the blank, padding and control tokens."""
        return index not in self._unspoken

    @cached_property
    def _unspoken(self) -> frozenset[int]:
        found = (n for n, x in enumerate(self.symbols) if x in _UNSPOKEN or _CONTROL_TOKEN.match(x))
        return frozenset([self.blank, *found])

    def encode(self, text: str) -> list[int]:
        """Returns the outputs that spell a text, by the tokenizer. Each of them is spoken."""
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """As `encode`, for many texts in one call."""
        if self.tokenizer is None:
            raise ValueError("this vocabulary has no tokenizer")
        encodings = parse_tokenizer(self.tokenizer).encode_batch_fast(
            texts, add_special_tokens=False
        )
        size, unspoken = len(self), self._unspoken
        return [[n for n in x.ids if n < size and n not in unspoken] for x in encodings]

    def encode_inside(self, text: str) -> list[int]:
        """As `encode`, for letters that follow others without a space."""
        assert self.tokenizer is not None
        tokens = parse_tokenizer(self.tokenizer).model.tokenize(text)
        return [x.id for x in tokens if x.id < len(self) and self.is_spoken(x.id)]

    def text(self, indices: Iterable[int]) -> str:
        """Returns the text of a label sequence whose CTC repeats are already merged."""
        spoken = (self.symbols[index] for index in indices if self.is_spoken(index))
        return join_symbols(spoken, self.post_process)

    def respell(self, text: str) -> str:
        """Writes a text in the alphabet's own characters, so that equivalent texts are spelt alike.

        NFC alone will not do. It takes apart letters that alphabets have whole, such as the Bengali
        U+09DF, and it joins the accents and the Korean jamo that others have apart.
        """
        if text.isascii():
            return text
        return "".join(map(self._spell_cluster, _CLUSTER.findall(normalize("NFC", text))))

    @cached_property
    def _letters(self) -> dict[str, str]:
        return {normalize("NFD", c): c for symbol in self.symbols for c in symbol}

    def _spell_cluster(self, cluster: str) -> str:
        """Returns a letter and its marks in the fewest of the alphabet's characters, if it can."""
        rest, spelt = normalize("NFD", cluster), ""
        while rest:
            sizes = range(_LONGEST_DECOMPOSITION, 0, -1)
            if not (size := next((n for n in sizes if rest[:n] in self._letters), 0)):
                return cluster
            spelt, rest = spelt + self._letters[rest[:size]], rest[size:]
        return spelt


def piece_vocabulary(tokenizer: str, outputs: int, blank: int) -> Vocabulary:
    """Returns the alphabet of a model with so many outputs, from the text of its tokenizer.json.

    The blank may be any token, or an output that the tokenizer lacks. Raises `ValueError` if the
    text is no tokenizer.
    """
    tokens = map(parse_tokenizer(tokenizer).id_to_token, range(outputs))
    symbols = [token or f"<unused{index}>" for index, token in enumerate(tokens)]
    if symbols[blank] not in ("<s>", "<pad>"):
        symbols[blank] = "<s>" if "<pad>" in symbols else "<pad>"
    return Vocabulary(tuple(symbols), blank, "sentencepiece", tokenizer)


@lru_cache(maxsize=8)
def parse_tokenizer(text: str) -> Tokenizer:
    """Returns the tokenizer in the text of a tokenizer.json. Callers share it."""
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower kind
        raise ValueError(f"the tokenizer cannot be read: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def in_capitals(text: str) -> bool:
    """Whether a text is in capitals, but for stray letters such as an é that was left small."""
    letters = set(text)
    return sum(x != x.lower() for x in letters) > 2 * sum(x != x.upper() for x in letters)


def written(symbol: str, post_process: str) -> str:
    """Returns a symbol's share of the text, with a space wherever it ends a word."""
    if post_process in WORD_BOUNDARIES:
        return symbol.replace(WORD_BOUNDARIES[post_process], " ")
    if post_process in CONTINUATIONS:
        return (symbol + " ").replace(CONTINUATIONS[post_process] + " ", "")
    return (symbol.replace("<SIL>", "") if post_process == "silence" else symbol) + " "


def join_symbols(symbols: Iterable[str], post_process: str) -> str:
    """Returns the text that the symbols spell, with single spaces between words."""
    if post_process == "letter":  # as below, but quick enough for a whole corpus
        return " ".join("".join(symbols).replace(_BAR, " ").split())
    if post_process == "sentencepiece":
        symbols = _with_bytes_decoded(symbols)
    return " ".join("".join(written(symbol, post_process) for symbol in symbols).split())


def _with_bytes_decoded(pieces: Iterable[str]) -> Iterator[str]:
    """Yields the pieces, with each run of byte pieces as its text, or else as U+FFFD for each."""
    for are_bytes, run in groupby(pieces, lambda piece: bool(BYTE_PIECE.fullmatch(piece))):
        if not are_bytes:
            yield from run
            continue
        content = bytes(int(piece[3:5], 16) for piece in run)
        try:
            yield content.decode()
        except UnicodeDecodeError:
            yield "\ufffd" * len(content)


def are_phones(vocabulary: Vocabulary, kind: str) -> bool:
    """Whether the symbols are phones: they stand apart, and the labels are not words."""
    return vocabulary.post_process in SPACED and kind != WORDS


def choose_post_process(
    symbols: Iterable[str], stated: str | None = None, kind: str | None = None, meant: bool = False
) -> str:
    """Returns the `post_process` for these symbols: the `stated` one, or else an inferred one.

    `kind` is the label files' suffix, which alone tells phones of one letter from letters.
    `letter` is fairseq's default, so files state it for any alphabet. It is taken at its word only
    where there is a bar to part the words, and for phones only if it is known to be `meant`.
    """
    units = [symbol for symbol in symbols if not TAG.fullmatch(symbol)]
    if stated and (stated != "letter" or (_BAR in units and (meant or kind not in PHONE_KINDS))):
        return stated
    if kind in (WORDS, *PHONE_KINDS):
        return "none"
    if marked := _post_process_by_marks(units):
        return marked
    unspaced = sum(bool(UNSPACED_SCRIPT.match(symbol)) for symbol in units)
    return "letter" if 2 * unspaced > len(units) or all(map(_CLUSTER.fullmatch, units)) else "none"


def post_process_of_labels(symbols: Collection[str], kind: str, model: Vocabulary) -> str:
    """Returns the `post_process` of references, which need not be in the model's units."""
    if kind == WORDS:
        return "none"
    if model.tokenizer:  # its pieces include letters, and perhaps a bar
        return choose_post_process(symbols, kind=kind)
    if set(symbols) - {UNKNOWN} <= model.label_ids.keys():
        return model.post_process
    marks = symbols if kind == "ltr" else set(symbols) - set(model.symbols)  # phones have bars too
    if model.post_process in SPACED and not _post_process_by_marks(marks):
        return model.post_process
    return choose_post_process(symbols, kind=kind)


def _post_process_by_marks(symbols: Collection[str]) -> str | None:
    # Among pieces, a bar is punctuation.
    if sum(_PIECE in symbol for symbol in symbols) > (_BAR in symbols):
        return "sentencepiece"
    for name, mark in (("subword_nmt", "@@"), ("_EOW", "_EOW")):
        if any(symbol.endswith(mark) and symbol != "@@" for symbol in symbols):
            return name
    if _BAR in symbols:
        return "letter"
    return "wordpiece" if sum(symbol.startswith("_") for symbol in symbols) > 1 else None
