"""Collects problems, so that one pass over a data folder finds them all."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from typing import NamedTuple

from w2v_plugin.errors import InputError
from w2v_plugin.text.files import raise_together

EXAMPLES = 5


class Check(Enum):
    """The checks that stop a run unless `task.skip_checks` names them."""

    LABEL_ORDER = "label_order"
    WORD_BREAKS = "word_breaks"
    DICTIONARY = "dictionary"
    EMPTY_LABELS = "empty_labels"
    SAME_SOUND = "same_sound"
    NORMALIZE = "normalize"
    SAME_DATA = "same_data"


class Mistake(NamedTuple):
    """What a check has found: data that can be read, but is almost surely not what was meant."""

    check: Check
    text: str


@dataclass
class Report:
    """The problems found. Errors stop every command, and mistakes stop training."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    examples: int | None = EXAMPLES  # places that a warning lists; None for all
    mistakes: list[Mistake] = field(default_factory=list)

    def mistake(self, check: Check, text: str) -> None:
        """Notes a warning that stops training unless its check is skipped."""
        self.warnings.append(text)
        self.mistakes.append(Mistake(check, text))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Notes an `InputError` that ends the block, and carries on after it."""
        try:
            yield
        except InputError as error:
            self.errors.append(str(error))

    def raise_errors(self) -> None:
        raise_together(self.errors)


def describe_mistakes(mistakes: Sequence[Mistake], skipped: Collection[Check] = ()) -> list[str]:
    """Returns an error for each mistake whose check is not skipped."""
    left = [mistake for mistake in mistakes if mistake.check not in skipped]
    setting = skip_checks_setting([mistake.check for mistake in left], skipped)
    return [f"{mistake.text} To train on it as it is, add {setting}" for mistake in left]


def skip_checks_setting(checks: Collection[Check], skipped: Collection[Check] = ()) -> str:
    """Returns the setting that skips these checks, besides those that are skipped already."""
    names = (check.value for check in Check if check in checks or check in skipped)
    return f"task.skip_checks={','.join(names)}"


def counted(number: int, noun: str) -> str:
    """Returns such as "1 clip" or "2,000 clips"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[str], total: int, most: int | None = EXAMPLES) -> str:
    """Returns the first of `total` items, and how many are not shown."""
    shown = list(islice(items, most))
    rest = total - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")
