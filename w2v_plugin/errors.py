"""`InputError`, the limits beyond which input is refused, and the wording that messages share."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

# Each limit lies far above real use. docs/data.md lists them.
MAX_LINE_BYTES = 1 << 20  # an hour of speech takes about a tenth of this as spaced letters
MAX_CLIP_SECONDS = 2 * 3600  # of audio that is held whole; streams have no limit
MAX_SYMBOLS = 100_000
MIN_SAMPLE_RATE = 1000  # a damaged header with a tiny rate would be resampled to gigabytes
MAX_TEXT_BYTES = 400_000_000  # for `w2v lm`: about 70 million words
MAX_ORDER = 6  # of an n-gram model; as in KenLM's usual build
MAX_ALIGNED_CHARACTERS = 2_000_000  # of one text: some 40 hours of speech

EXAMPLES = 5  # that a message lists
_ERRORS_RAISED = 20
# Control characters, line separators, and the stand-ins for bytes of a file name that is not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class InputError(ValueError):
    """Bad data, settings or files. The message names the place, the cause and the way out."""


def printable(text: str) -> str:
    """Returns the text on one line, with control characters written as escapes."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def printable_lines(text: str) -> str:
    """Returns a message of several lines with its other control characters written as escapes."""
    return "\n".join(map(printable, text.split("\n")))


def how_to_install(extra: str) -> str:
    """Returns the sentence that tells a user how to install an optional extra."""
    return f"Install the `{extra}` extra: in a clone, run uv pip install '.[{extra}]'"


def counted(number: int, noun: str) -> str:
    """Returns such as "1 clip" or "2,000 clips"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[str], total: int, most: int | None = EXAMPLES) -> str:
    """Returns the first of `total` items, and how many are not shown."""
    shown = list(islice(items, most))
    rest = total - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def quoted(text: str) -> str:
    """Returns a file's text for a message: short, with invisible characters spelt out."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def raise_together(errors: Sequence[str]) -> None:
    """Raises one `InputError` for all that was found wrong in some files, if anything was."""
    if len(errors) == 1:
        raise InputError(errors[0])
    if errors:
        rest = ["`w2v check` lists the rest."] if len(errors) > _ERRORS_RAISED else []
        raise InputError("\n  ".join([f"{len(errors):,} errors:", *errors[:_ERRORS_RAISED], *rest]))


def duration(seconds: float) -> str:
    """Returns a length of time in the unit that suits it, as in `90 s`, `4.5 min` or `12 h`."""
    unit, name = (1, "s") if seconds < 100 else (60, "min") if seconds < 6000 else (3600, "h")
    value = seconds / unit
    return f"{value:,.0f} {name}" if value >= 10 else f"{value:.2g} {name}"
