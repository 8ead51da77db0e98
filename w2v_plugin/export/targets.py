"""The formats that `w2v export` writes, each as one entry of `TARGETS`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import ClassVar, NamedTuple

from torch import Tensor

from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.checkpoints.hub import VOCABULARIES
from w2v_plugin.checkpoints.kept_lm import EXPORTED_FILES
from w2v_plugin.checkpoints.load import model_files
from w2v_plugin.checkpoints.onnx_folder import DESCRIPTION, GRAPH, describe
from w2v_plugin.errors import InputError
from w2v_plugin.export import to_fairseq, to_onnx, to_sherpa, to_transformers, to_web
from w2v_plugin.export.distance import PROBE_FRAMES
from w2v_plugin.outputs import refuse_to_replace
from w2v_plugin.text.vocabulary import Vocabulary

# What an earlier export may have left, by a file that only such an export has. Without that one,
# files of these names are the user's. All are glob patterns.
_EARLIER_FILES = {
    EXPORTED_FILES[0]: EXPORTED_FILES,
    DESCRIPTION: (GRAPH, f"{GRAPH}.data", "vocab.json", "preprocessor_config.json", DESCRIPTION),
    to_sherpa.SPELLER: (to_sherpa.TOKENS, to_sherpa.SEARCH, to_sherpa.SPELLER),
    "w2v-part-*.js": to_web.OWNED,
}


class ExportOptions(NamedTuple):
    """The arguments of `w2v export`."""

    model: str
    out: Path
    to: str
    blank: str | None = None
    language: str | None = None
    int8: bool = False
    no_lm: bool = False
    web_runtime: Path | None = None
    overwrite: bool = False


class StagedExport(NamedTuple):
    """A model on its way out, and the hidden folder in which its files are made."""

    checkpoint: Checkpoint
    vocabulary: Vocabulary
    folder: Path
    main: Path  # where the file that makes the others loadable will lie
    probes: list[Tensor]  # test signals, the longest first


class ExportTarget:
    """One format. Making one refuses what it can before the model is loaded."""

    library: ClassVar[str]  # which computes the logits that are checked
    flags: ClassVar[tuple[str, ...]] = ()  # the options that not every target takes
    readme: ClassVar[str | None] = None  # the template, if the export is a folder of its own
    holds_lm: ClassVar[bool] = False
    any_length: ClassVar[bool] = False  # whether shorter probes are run too
    extends: ClassVar[tuple[str, ...]] = ()  # files that it rewrites without a loss

    def __init__(self, options: ExportOptions) -> None:
        self.options = options

    def place(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Path:
        """Returns the path of the main file. Refuses a model that the format cannot hold."""
        raise NotImplementedError

    def write(self, staged: StagedExport) -> Tensor:
        """Writes the model, and returns the library's logits (frames, symbols) for the probes."""
        raise NotImplementedError

    def quantise(self, staged: StagedExport) -> Tensor:
        """Turns the written model into int8, and returns its logits again."""
        raise NotImplementedError

    def finish(self, staged: StagedExport, logits: Tensor) -> None:
        """Adds what goes around a model whose logits have passed the check."""

    def stale_files(self) -> list[Path]:
        """Returns the files of earlier exports, which go unless they are written anew."""
        return []


class _Folder(ExportTarget):
    """A folder that holds one whole recogniser."""

    main: ClassVar[str]

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        _check_folder(options)
        # Hidden files, as git's, do not count.
        if not options.overwrite and any(options.out.glob("[!.]*")):
            raise InputError(
                f"{options.out} exists and is not empty. Choose another folder, or add --overwrite "
                "to replace the files of an earlier export, with any README.md."
            )

    def place(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Path:
        return self.options.out / self.main

    def stale_files(self) -> list[Path]:
        out = self.options.out
        found = (patterns for mark, patterns in _EARLIER_FILES.items() if any(out.glob(mark)))
        return [file for patterns in found for pattern in patterns for file in out.glob(pattern)]


class _Transformers(_Folder):
    library, readme, main, holds_lm = "transformers", "transformers", "config.json", True

    def __init__(self, options: ExportOptions) -> None:
        to_transformers.require_library()
        super().__init__(options)

    def write(self, staged: StagedExport) -> Tensor:
        checkpoint, vocabulary, folder, _, (probe,) = staged
        to_transformers.write(checkpoint, vocabulary, folder)
        to_transformers.refuse_leftovers(folder, self.options.out)
        return to_transformers.run(folder, checkpoint, probe, vocabulary)


class _Graph(_Folder):
    """A folder that is made from an ONNX graph."""

    library, any_length = "ONNX Runtime", True
    flags: ClassVar[tuple[str, ...]] = ("int8",)
    from_audio: ClassVar[bool] = True

    def __init__(self, options: ExportOptions) -> None:
        to_onnx.require_libraries()
        if options.out.suffix == ".onnx":
            raise InputError(
                f"{options.out}: name a folder, which gets the model and its alphabet."
            )
        super().__init__(options)

    def write(self, staged: StagedExport) -> Tensor:
        checkpoint, vocabulary, folder, _, probes = staged
        to_onnx.write(checkpoint, vocabulary, folder, from_audio=self.from_audio)
        return to_onnx.run(folder, checkpoint, probes)

    def quantise(self, staged: StagedExport) -> Tensor:
        to_onnx.quantise(staged.folder)
        return to_onnx.run(staged.folder, staged.checkpoint, staged.probes)


class _Onnx(_Graph):
    readme, main, holds_lm, from_audio = "onnx", GRAPH, True, False

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        if (options.out / _Transformers.main).exists():
            raise InputError(
                f"{options.out} has a {_Transformers.main}, so `w2v` would take it for a "
                "transformers model. Choose another folder."
            )

    def finish(self, staged: StagedExport, logits: Tensor) -> None:
        describe(staged.folder, staged.checkpoint, staged.vocabulary)


class _Sherpa(_Onnx):
    readme, from_audio = "sherpa", True

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        to_sherpa.require_library()

    def place(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Path:
        to_sherpa.refuse_unfit(checkpoint, vocabulary, self.options.model)
        return super().place(checkpoint, vocabulary)

    def finish(self, staged: StagedExport, logits: Tensor) -> None:
        super().finish(staged, logits)
        to_sherpa.write(staged.vocabulary, staged.folder)
        to_sherpa.check(staged.folder, staged.vocabulary, staged.probes[0], logits[:PROBE_FRAMES])


class _Web(_Graph):
    readme, main = "web", to_web.MAIN
    flags = ("int8", "web_runtime")

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        self._runtime = to_web.get_runtime(options.web_runtime)

    def place(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Path:
        to_web.check_size(checkpoint, self.options.model, self.options.int8)
        return super().place(checkpoint, vocabulary)

    def finish(self, staged: StagedExport, logits: Tensor) -> None:
        to_web.write(staged.checkpoint, staged.vocabulary, staged.folder, self._runtime)


class _Fairseq(ExportTarget):
    library = "fairseq"

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        self._file = options.out if options.out.suffix == ".pt" else options.out / "model.pt"
        sources = model_files(options.model)
        refuse_to_replace([self._file], overwrite=options.overwrite, sources=sources)

    def place(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Path:
        return self._file

    def write(self, staged: StagedExport) -> Tensor:
        checkpoint, vocabulary, folder, main, (probe,) = staged
        to_fairseq.write(checkpoint, vocabulary, folder, main)
        return to_fairseq.run(folder / main.name, probe, vocabulary)

    def finish(self, staged: StagedExport, logits: Tensor) -> None:
        for dictionary in staged.folder.glob("dict.*.txt"):
            if staged.main.with_name(dictionary.name).exists():  # with the same alphabet: it stays
                dictionary.unlink()


class _MmsAdapter(ExportTarget):
    library, extends = "transformers", (VOCABULARIES,)

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        to_transformers.require_library()
        _check_folder(options)

    def place(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Path:
        given = self.options
        return to_transformers.language_path(given.out, checkpoint, given.model, given.overwrite)

    def write(self, staged: StagedExport) -> Tensor:
        checkpoint, vocabulary, folder, main, (probe,) = staged
        to_transformers.write_language(checkpoint, vocabulary, folder, main.parent)
        return to_transformers.run_language(folder, checkpoint, probe, vocabulary)


TARGETS: dict[str, type[ExportTarget]] = {
    "transformers": _Transformers,
    "onnx": _Onnx,
    "sherpa-onnx": _Sherpa,
    "web": _Web,
    "fairseq": _Fairseq,
    "mms-adapter": _MmsAdapter,
}


def _check_folder(options: ExportOptions) -> None:
    """Refuses an output folder that is a file, or the model's own."""
    out, model = options.out, Path(os.path.expanduser(options.model))
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Name a folder for the export.")
    if out.exists() and model.is_dir() and out.samefile(model):
        raise InputError(
            f"{out} is the folder of the model itself, which is never replaced. Choose another."
        )
