"""Cleans transcripts. It takes away only what is not spoken, whatever the script."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import regex

from w2v_plugin.prepare.apostrophes import quotation_pattern
from w2v_plugin.prepare.clips import Findings
from w2v_plugin.prepare.markup import MARK, unquoted, without_html
from w2v_plugin.prepare.options import TextOptions

# Unicode counts these as punctuation, but they are read aloud, so they stay and are reported.
_SPOKEN_MARKS = "%‰٪％&＆@#§"
# Parts of a word when letters surround them: Catalan l·l, Hebrew acronyms, and the joiners that
# Persian and the Indic scripts spell with.
_INSIDE_WORDS = "·״\u200c\u200d"
# A joiner ends a word too: after a virama it makes another letter, such as a Malayalam chillu, and
# after an Arabic letter it marks an abbreviation.
_FINAL_JOINER = r"(?<=[\p{ccc=Virama}\p{Arabic}])\u200d"
# Armenian writes its stress, exclamation and question marks over a vowel inside the word.
_OVER_VOWELS = "՛՜՞"
_HEBREW_GERESH = "׳"
_COLOUR_CODE = r"\x1b\[[\d;]*m"  # in text that was copied from a terminal

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー]"
_LETTER = r"[\p{L}\p{M}]"
_APOSTROPHES = str.maketrans(dict.fromkeys("’‘`´＇", "'"))

# One --replace or --replace-regex.
_Rule = tuple[str | re.Pattern[str], str]


class Cleaner:
    def __init__(
        self,
        options: TextOptions,
        turkish_i: bool,
        corpus: Iterable[str] = (),
        findings: Findings | None = None,
    ) -> None:
        """`findings` gets the transcriber's marks that are removed."""
        self._options = options
        self._findings = findings
        self._keeps_brackets = not set(options.keep).isdisjoint("<[{")
        self._turkish_i = turkish_i
        self._rules = [
            (_composed(old) if isinstance(old, str) else old, new) for old, new in options.replace
        ]
        self._html_rules = [rule for rule in self._rules if _names_html(rule)]
        self._word_rules = [rule for rule in self._rules if not _names_html(rule)]
        self._quotation = quotation_pattern(corpus)
        self._apostrophes = {k: v for k, v in _APOSTROPHES.items() if chr(k) not in options.keep}

        # The bar is the labels' word boundary, so it can never stay.
        kept = regex.escape(_SPOKEN_MARKS + _HEBREW_GERESH + options.keep.replace("|", ""))
        stays = (
            rf"(?![{kept}]|(?<={_LETTER})[{_INSIDE_WORDS}]{_LETTER}"
            rf"|(?<={_LETTER})'|'{_LETTER}|{_FINAL_JOINER})"
        )
        self._invisible = regex.compile(
            rf"{_COLOUR_CODE}|{stays}(?!\u200b)[\p{{Cf}}\p{{Cs}}{_OVER_VOWELS}]"
        )
        marks = rf"(?:{stays}[\p{{P}}\p{{Cc}}|\u200b])+"
        self._marks = regex.compile(marks)
        self._marks_in_unspaced = regex.compile(rf"(?<={_UNSPACED}){marks}(?={_UNSPACED})")

    def __call__(self, text: str) -> str:
        return self.finish(self.replace(text))

    def replace(self, text: str, where: str = "", spared: Collection[str] = ()) -> str:
        """Removes HTML, applies the user's rules, and then removes a transcriber's marks.

        A rule for `&` must not see `&amp;`, so only rules that name HTML come before its removal.
        """
        if self._html_rules:
            text = _apply(self._html_rules, text)
        return self.remove_marks(_apply(self._word_rules, without_html(text)), where, spared)

    def remove_marks(self, text: str, where: str = "", spared: Collection[str] = ()) -> str:
        """Removes a transcriber's marks, but for those in `spared`, given in lower case."""
        if self._keeps_brackets or not ("<" in text or "[" in text or "{" in text):
            return text

        def remove(mark: re.Match[str]) -> str:
            if mark[0].lower() in spared:
                return f" {mark[0]} "
            if self._findings is not None:
                self._findings.markup.setdefault(mark[0], where)
            return " "

        return " ".join(MARK.sub(remove, unquoted(text)).split())

    def replace_in_phones(self, text: str) -> str:
        """Applies the user's rules alone, as a phone's case and marks are part of its name."""
        return _apply(self._rules, text)

    def finish(self, text: str) -> str:
        text = self._invisible.sub("", text.translate(self._apostrophes))
        if "'" in text and "'" not in self._options.keep:
            text = self._quotation.sub(r" \1 ", text)
        text = self._marks.sub(" ", self._marks_in_unspaced.sub("", text))
        return " ".join(_composed(self._set_case(_composed(text))).split())

    def _set_case(self, text: str) -> str:
        if self._options.case == "lower":
            # Python lowers İ to an i with a second dot above it, which no language writes.
            return (text.replace("I", "ı") if self._turkish_i else text).replace("İ", "i").lower()
        if self._options.case == "upper":
            return (text.replace("i", "İ") if self._turkish_i else text).upper()
        return text


def cleaner_for(texts: Sequence[str], options: TextOptions, findings: Findings) -> Cleaner:
    """The texts as a whole show how their i and their apostrophes are meant."""
    texts = list(map(without_html, texts))
    turkish_i = options.turkish_i
    if turkish_i is None:
        turkish_i = options.case != "keep" and has_turkish_i(texts)
        if turkish_i:
            findings.notes.append("I pairs with ı and İ with i, as in Turkish (--no-turkish-i).")
    return Cleaner(options, turkish_i, texts, findings)


def has_turkish_i(texts: Iterable[str]) -> bool:
    """Whether ı and İ are ordinary letters here, as in Turkish and Azerbaijani.

    They are a third of Turkish's i-like letters, so a few foreign names do not decide it.
    """
    turkish = plain = 0
    for text in texts:
        turkish += text.count("ı") + text.count("İ")
        plain += text.count("i") + text.count("I")
    return turkish > 0.1 * (turkish + plain)


def _names_html(rule: _Rule) -> bool:
    written = rule[0] if isinstance(rule[0], str) else rule[0].pattern
    return without_html(written) != written


def _apply(rules: Sequence[_Rule], text: str) -> str:
    text = " ".join(_composed(text).split())
    for old, new in rules:
        text = text.replace(old, new) if isinstance(old, str) else old.sub(new, text)
    return text


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)
