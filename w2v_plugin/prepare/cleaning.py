"""Cleans transcripts. It takes away only what is not spoken, whatever the script.

That is HTML, a transcriber's marks for noises, punctuation, invisible characters and letter case.
A transcript is not a web page, so no HTML parser is used. One would also take `<noise>` and the
`<b and c>` of a formula for tags, and read `rock&reggae` as `rock®gae`.
"""

from __future__ import annotations

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from html.entities import html5

import regex

from w2v_plugin.prepare import Clip, TextOptions
from w2v_plugin.prepare.report import Findings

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
_Rule = tuple[str | re.Pattern[str], str]  # one --replace or --replace-regex

_INLINE = (
    "a|abbr|acronym|b|bdi|bdo|big|blink|cite|code|data|del|dfn|em|font|i|ins|kbd|label|mark|nobr|q"
    "|rb|rp|rt|ruby|s|samp|small|span|strike|strong|sub|sup|time|tt|u|var|wbr"
)
# These stand between words.
_BLOCK = (
    "address|article|aside|audio|blockquote|body|br|button|caption|center|col|colgroup|dd|details"
    "|div|dl|dt|embed|fieldset|figcaption|figure|footer|form|h[1-6]|head|header|hr|html|iframe|img"
    "|input|legend|li|link|main|meta|nav|noscript|o:p|object|ol|option|p|picture|pre|section|select"
    "|source|summary|table|tbody|td|textarea|tfoot|th|thead|title|tr|ul|video"
)
_FLAGS = "async|autoplay|checked|compact|controls|defer|disabled|hidden|noshade|nowrap|selected"
# Other bare words, as in `a <b and c> d`, are attributes only beside one with a value.
_ATTRIBUTES = rf"""(?:\s[\s\w:-]*=(?:[^<>"']|"[^"]*"|'[^']*')*|(?:\s+(?:{_FLAGS}))*\s*/?)"""
_BRACKETED = re.compile(r"\[[^\[\]]*\]|<[^<>]*>|\{[^{}]*\}")  # words that may not be spoken
# Guillemets, as a keyboard without them has it.
_QUOTED = re.compile(r"<<([^<>]+)>>")
_TAG = re.compile(
    r"<!--.*?-->|<!doctype[^<>]*>"
    # What these hold is not spoken: code, and the reading that is printed above a word.
    rf"|<(?P<code>script|style){_ATTRIBUTES}>.*?</(?P=code)\s*>"
    rf"|<r[pt]{_ATTRIBUTES}>.*?(?:</r[pt]>|(?=</ruby>))"
    rf"|<(?!(?<=<<)[^<>]+>>)/?(?:{_INLINE}|(?P<block>{_BLOCK})){_ATTRIBUTES}>",
    re.IGNORECASE | re.DOTALL,
)
# Only numbers and the commonest names may lack their semicolon.
_ENTITY = re.compile(
    r"&(?:#\d{1,7}(?!\d);?|#x[\da-f]{1,6};|(?P<name>[a-z\d]+;)|(?:amp|gt|lt|nbsp|quot)\b)",
    re.IGNORECASE,
)
_NOISES = (
    "noise|laugh|laughs|laughter|laughing|cough|coughs|breath|sigh|sighs|music|applause|silence|sil"
    "|pause|spn|nsn"
)
# A word in angle brackets is never spoken. One in other brackets may be, as where a Bible or an
# edition supplies a word, so only the names of noises count there.
MARK = re.compile(
    rf"<[^\W\d_][\w:-]+\s*/>|<[^\W\d_][\w:-]+>|[\[{{](?:[a-z]+[ _-])?(?:{_NOISES})[\]}}]"
    # A tag of any name, if it closes or has an attribute with a value.
    r"|</[^\W\d_][\w:-]*>"
    r"""|<[^\W\d_][\w:-]*\s(?:\s*[\w:-]+=|[\s\w:-]+=\s*(?=["']))(?:[^<>"']|"[^"]*"|'[^']*')*>""",
    re.IGNORECASE,
)

_NOT_UNDERSTOOD = (
    r"unintell?ig[ai]ble|inaudible|incomprehensible|indistinct|indiscernible|[iu]ndecipherable"
    r"|unclear|unint|inaud|incompréhensible|ininteli?l?ig[ií][bv](?:le|el)|inaudível"
    r"|incomprensibi?le|unverständlich|unv|onverstaanbaar|nesrozumiteln[éě]|niezrozumiałe"
    r"|неразборчиво|нрзб|x{2,}"
)
_EXTENT = r"(?:[\W\d_]{0,20}?(?:speech|words?|phrase|syllables?|s|secs?|seconds?|at)\b){0,3}"
# Speech that the transcriber could not make out. Outside brackets only CHAT's words count, as
# `xx` is a letter in some languages, `???` ends questions, and `unclear` may have been said.
UNINTELLIGIBLE = re.compile(
    r"(?<![\w'’\u0300-\u036f])(?:x{3,}|yyy)(?![\w'’\u0300-\u036f])"
    rf"|[\[<{{(*]{{1,2}}{_EXTENT}[\s\d_]{{0,9}}(?:{_NOT_UNDERSTOOD}){_EXTENT}"
    r"[\s\d:.,?/_-]{0,30}[\]>})*]{1,2}"
    r"|\(\(\s*\?*\s*\)\)|\(\s*\?{2,}\s*\)|[\[<{]\s*\?+\s*[\]>}]",
    re.IGNORECASE,
)

_APOSTROPHE = "['’‘`´＇]"
# Words that start or end with an apostrophe in Italian, English, Dutch, Afrikaans and German.
_STARTS = "sto sta sti ste na nu tis twas Tis Twas em cause cos til bout n s t k ne nen"
_ENDS = "po be mo fa va di da sta de ca ol nothin somethin goin doin comin talkin lookin gettin"
_PAIR = regex.compile(rf"(?<!{_LETTER}){_APOSTROPHE}{_LETTER}.*?{_APOSTROPHE}(?!{_LETTER})")
_EDGE = regex.compile(
    rf"(?<!{_LETTER}){_APOSTROPHE}(?P<start>\p{{Ll}}{_LETTER}*)"
    rf"|(?<=(?P<end>{_LETTER}+)){_APOSTROPHE}(?!{_LETTER})"
)
_MARKED = "marked as unintelligible; to keep such clips, --replace the mark"
_OPEN = regex.compile(rf"{_APOSTROPHE}(?:(?<!{_LETTER}.)|(?!{_LETTER}))")


def clean_clips(clips: Sequence[Clip], clean: Cleaner, findings: Findings) -> list[Clip]:
    """Cleans the clips' texts, and returns those that still have one.

    A text with a gap in it is of no use: the model would learn to pass over speech.
    """
    for clip in clips:
        text = clip.text if clip.replaced else clean.apply_rules(clip.text)
        if UNINTELLIGIBLE.search(text):
            findings.left_out[_MARKED].append(clip.where)
            clip.text = ""
            continue
        text = clean.remove_marks(text, clip.where)
        if "\ufffd" in text:
            findings.lists["An earlier conversion lost a letter (\ufffd)"].append(clip.where)
        for tag in _BRACKETED.findall(text):
            findings.tags.setdefault(tag, clip.where)
        clip.text = clean.finish(text)
        if not clip.text:  # nearly always speech that nobody has typed yet, and not silence
            findings.left_out["no transcript"].append(clip.where)
    return [clip for clip in clips if clip.text]


def cleaner_for(texts: Sequence[str], options: TextOptions, findings: Findings) -> Cleaner:
    """Returns a cleaner that has learned from the texts how their i and apostrophes are meant."""
    texts = list(map(without_html, texts))
    turkish_i = options.turkish_i
    if turkish_i is None:
        turkish_i = options.case != "keep" and has_turkish_i(texts)
        if turkish_i:
            findings.notes.append("I pairs with ı and İ with i, as in Turkish (--no-turkish-i).")
    return Cleaner(options, turkish_i, texts, findings)


class Cleaner:
    """Cleans a text when called. `findings` gets the transcriber's marks that are removed."""

    def __init__(
        self,
        options: TextOptions,
        turkish_i: bool,
        corpus: Iterable[str] = (),
        findings: Findings | None = None,
    ) -> None:
        self._options, self.turkish_i, self._findings = options, turkish_i, findings
        self._keeps_brackets = not set(options.keep).isdisjoint("<[{")
        self._rules = [(_nfc(x) if isinstance(x, str) else x, new) for x, new in options.replace]
        self._html_rules = [rule for rule in self._rules if _names_html(rule)]
        self._word_rules = [rule for rule in self._rules if not _names_html(rule)]
        self._quotation = _quotation_pattern(corpus)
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
        """Removes HTML, applies the user's rules, and then removes a transcriber's marks."""
        return self.remove_marks(self.apply_rules(text), where, spared)

    def apply_rules(self, text: str) -> str:
        """Removes HTML, and applies the user's rules.

        A rule for `&` must not see `&amp;`, so only rules that name HTML come before its removal.
        """
        if self._html_rules:
            text = _apply(self._html_rules, text)
        return _apply(self._word_rules, without_html(text))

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
        """Removes punctuation and invisible characters, and sets the letter case."""
        text = self._invisible.sub("", text.translate(self._apostrophes))
        if "'" in text and "'" not in self._options.keep:
            text = self._quotation.sub(r" \1 ", text)
        text = self._marks.sub(" ", self._marks_in_unspaced.sub("", text))
        return " ".join(_nfc(self._set_case(_nfc(text))).split())

    def _set_case(self, text: str) -> str:
        if self._options.case == "lower":
            # Python lowers İ to an i with a second dot above it, which no language writes.
            return (text.replace("I", "ı") if self.turkish_i else text).replace("İ", "i").lower()
        if self._options.case == "upper":
            return (text.replace("i", "İ") if self.turkish_i else text).upper()
        return text


def has_turkish_i(texts: Iterable[str]) -> bool:
    """Returns whether ı and İ are ordinary letters here, as in Turkish and Azerbaijani.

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
    text = " ".join(_nfc(text).split())
    for old, new in rules:
        text = text.replace(old, new) if isinstance(old, str) else old.sub(new, text)
    return text


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def without_html(text: str) -> str:
    """Removes tags, with a line break for `<br>` and blocks, and turns entities into characters.

    Text from the web is often escaped twice, as in `&amp;amp;`, so this repeats until none is left.
    """
    while "<" in text or "&" in text:
        plain = _ENTITY.sub(_character, _TAG.sub(lambda tag: "\n" if tag["block"] else "", text))
        if plain == text:
            break
        text = plain
    return text


def unquoted(text: str) -> str:
    """Frees the words of `<<hello>>`, which would otherwise be taken for a mark."""
    return _QUOTED.sub(r" \1 ", text)


def _character(entity: re.Match[str]) -> str:
    if name := entity["name"]:  # a corpus in capitals has &NBSP;
        return html5.get(name) or html5.get(name.lower(), entity[0])
    return html.unescape(entity[0])


def _quotation_pattern(texts: Iterable[str]) -> regex.Pattern[str]:
    """Matches `'words'`, unless a mark belongs to a word that mostly has one without a partner."""
    alone: Counter[tuple[str | None, str | None]] = Counter()
    for text in filter(_OPEN.search, texts):
        pairs = [pair.span() for pair in _PAIR.finditer(text)]
        for edge in _EDGE.finditer(text):
            is_paired = any(start <= edge.start() < end for start, end in pairs)
            alone[edge["start"], edge["end"]] += -1 if is_paired else 1
    elided = [words for words, lead in alone.items() if lead > 1]
    return regex.compile(
        # A letter between two marks is quoted, except in rock 'n' roll.
        rf"(?<!{_LETTER})'(?!n'|\L<starts>(?!{_LETTER}|'))"
        rf"({_LETTER}.*?)(?<!(?<!{_LETTER}|')\L<ends>)'(?!{_LETTER})",
        starts=[*_STARTS.split(), *(start for start, _ in elided if start)],
        ends=[*_ENDS.split(), *(end for _, end in elided if end)],
    )
