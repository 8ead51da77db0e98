"""A data folder in fairseq's form, such as `w2v prepare` writes, to be merged or filtered."""

from __future__ import annotations

import os

from w2v_plugin.corpus.manifest import find_move
from w2v_plugin.corpus.split import role_of
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip
from w2v_plugin.prepare.audio_index import Folder
from w2v_plugin.prepare.output import DICTIONARY
from w2v_plugin.prepare.source import CorpusSource
from w2v_plugin.prepare.splits import split_name
from w2v_plugin.text.files import decode


def read_prepared(source: CorpusSource, top: Folder) -> list[Clip] | None:
    names = [name[:-4] for name in top.files if name.endswith(".ltr")]
    if DICTIONARY not in top.files or not names:
        return None
    clips: dict[object, Clip] = {}
    # `train` repeats the clips of `train_clean` and the like, so it comes last.
    for name in sorted(names, key=lambda name: role_of(name) == name):
        manifest, labels = top.path / f"{name}.tsv", top.path / f"{name}.ltr"
        if manifest.name not in top.files:
            raise InputError(f"{labels} has no {manifest.name} beside it. Add it, or remove this.")
        listed = decode(manifest.read_bytes(), manifest, source.options.encoding)
        root, *rows = listed.rstrip("\n").split("\n")
        texts = source.text(labels).removesuffix("\n").split("\n")
        if len(rows) != len(texts):
            raise InputError(
                f"{labels} has {len(texts)} lines, and {manifest} has {len(rows)} clips. "
                "Give each clip one line."
            )
        paths = [os.path.join(root.strip(), row.partition("\t")[0]) for row in rows]
        move = find_move(manifest, paths)
        for number, (path, letters) in enumerate(zip(paths, texts, strict=True), 2):
            audio = os.path.abspath(os.path.join(top.path, move.follow(path) if move else path))
            text = letters.replace(" ", "").replace("|", " ")
            clip = Clip(audio, text, f"{manifest}:{number}", split=split_name(name))
            clips.setdefault((audio, text, role_of(name) or name), clip)
        source.findings.guarded.append(manifest)
    return list(clips.values())
