"""Collects problems, so that one pass over a data folder finds them all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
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
    """Errors stop every command. Of the warnings, those that are mistakes stop training."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    examples: int | None = EXAMPLES  # places that a warning lists; None for all
    mistakes: list[Mistake] = field(default_factory=list)

    def mistake(self, check: Check, text: str) -> None:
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


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[str], total: int, most: int | None = EXAMPLES) -> str:
    """The first of `total` items, and how many are not shown."""
    shown = list(islice(items, most))
    rest = total - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")
