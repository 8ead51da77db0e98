"""Takes markup out of a text: HTML's tags and entities, and a transcriber's marks for noises.

A transcript is not a web page, so no HTML parser is used. One would also take `<noise>` and the
`<b and c>` of a formula for tags, and read `rock&reggae` as `rock®gae`.
"""

from __future__ import annotations

import html
import re
from html.entities import html5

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
