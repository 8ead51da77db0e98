"""Gets the files of onnxruntime-web that the page needs, from its npm package."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import subprocess
import tarfile
import tempfile
import zlib
from pathlib import Path

from w2v_plugin.errors import InputError, printable
from w2v_plugin.host import cache_folder
from w2v_plugin.outputs import replacing

PACKAGE = "onnxruntime-web@1.31.1"
# The build for the CPU alone, in the package's `dist`. Wherever they come from, these are checked.
_SHA256 = {
    "ort.wasm.min.js": "b8a78c408c40da65fdc8ba0846f7b2948e92a4c6d6b23cc8e4165e428ad95443",
    "ort-wasm-simd-threaded.mjs": (
        "30ed0b5cd1182ede931fea448afb567d4dc705ec957af09f108a2be5f770dac3"
    ),
    "ort-wasm-simd-threaded.wasm": (
        "4b884c203b0fa48d057be3332c65513ff85aa3c5bddd6946acc0fab7ecda001d"
    ),
}
_NPM_SECONDS = 600
_WAY_OUT = (
    f"Run `npm pack {PACKAGE}` on any machine, and name the file that it writes with --web-runtime."
)

Runtime = dict[str, bytes]  # each file by its name


def get_runtime(package: Path | None = None) -> Runtime:
    """Returns the files from a package file or folder, or else from the cache or the user's npm."""
    if package is not None:
        return _read(package)
    cache = cache_folder(PACKAGE)
    with contextlib.suppress(InputError):
        return _read(cache)
    with tempfile.TemporaryDirectory() as folder:
        runtime = _read(_download(Path(folder)))
    with contextlib.suppress(InputError):  # a cache that cannot be written only costs time
        for name, content in runtime.items():
            with replacing(cache / "dist" / name) as temporary:
                temporary.write_bytes(content)
    return runtime


def _download(folder: Path) -> Path:
    """Returns the package's file, which npm fetches from the registry that the user has set."""
    if not (npm := shutil.which("npm")):
        raise InputError(f"--to web gets {PACKAGE} with npm, which is not installed. {_WAY_OUT}")
    command = [npm, "pack", PACKAGE, "--ignore-scripts", "--loglevel=error"]
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, errors="replace", timeout=_NPM_SECONDS
        )
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_NPM_SECONDS} s"
    else:
        if not done.returncode and (file := next(folder.glob("*.tgz"), None)):
            return file
        cause = printable(done.stderr.strip().partition("\n")[0]) or "it wrote no file"
    raise InputError(f"npm could not get {PACKAGE} ({cause}). {_WAY_OUT}")


def _read(package: Path) -> Runtime:
    """Returns the files in a package's archive or folder, if they are the pinned ones."""
    try:
        if package.is_dir():
            runtime = {name: (package / "dist" / name).read_bytes() for name in _SHA256}
        else:
            with tarfile.open(package) as archive:
                files = {name: archive.extractfile(f"package/dist/{name}") for name in _SHA256}
                runtime = {name: file.read() if file else b"" for name, file in files.items()}
    except (OSError, EOFError, KeyError, tarfile.TarError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "it is another file, or damaged"
        raise InputError(f"{package} cannot be read as {PACKAGE}: {cause}. {_WAY_OUT}") from None
    for name, content in runtime.items():
        if hashlib.sha256(content).hexdigest() != _SHA256[name]:
            raise InputError(f"{package}: its {name} is not that of {PACKAGE}. {_WAY_OUT}")
    return runtime
