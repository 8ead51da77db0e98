"""Packaging. Beside the package it installs the recipes and the start-up hook."""

import re
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.install import install

HERE = Path(__file__).parent
EXPORT = ["transformers>=5"]
ONNX = [*EXPORT, "onnx>=1.18", "onnxruntime>=1.22", "onnx-ir>=1.2", "sherpa-onnx>=2"]
XLA = ["torch-xla==2.9.0", "torch==2.9.0", "torchaudio==2.9.0"]


class InstallWithHook(install):
    """Puts a .pth file at the root of site-packages, in wheels and editable installs alike."""

    def run(self):
        super().run()
        self.write_hook(Path(self.install_lib))

    @staticmethod
    def write_hook(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "w2v_plugin_hook.pth").write_text("import _w2v_plugin_hook\n")


def editable_with_hook():
    from setuptools.command.editable_wheel import editable_wheel

    class EditableWithHook(editable_wheel):
        def _run_build_commands(self, dist_name, unpacked_wheel, *rest):
            InstallWithHook.write_hook(Path(unpacked_wheel))
            return super()._run_build_commands(dist_name, unpacked_wheel, *rest)

    return EditableWithHook


setup(
    name="w2v_plugin",
    version=re.search(r'__version__ = "(.+)"', (HERE / "w2v_plugin/__init__.py").read_text())[1],
    description="Fine-tune wav2vec 2.0 with CTC as one static graph: a fairseq plugin",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10,<3.14",
    packages=[*find_packages(include=["w2v_plugin*"]), "w2v_plugin.recipes"],
    package_dir={"w2v_plugin.recipes": "config"},
    package_data={
        "w2v_plugin.recipes": ["*.yaml", "*/*.yaml"],
        "w2v_plugin.doctor": ["*.yaml"],
        "w2v_plugin.decode": ["*.html"],
        "w2v_plugin.export": ["*.md", "page/*"],
    },
    py_modules=["_w2v_plugin_hook"],
    entry_points={"console_scripts": ["w2v = w2v_plugin.cli.main:main"]},
    cmdclass={"install": InstallWithHook, "editable_wheel": editable_with_hook()},
    # `make test-oldest` runs the tests with the lowest versions that fit together.
    install_requires=[
        "torch>=2.9",
        "fairseq==0.12.2",
        "torchaudio>=2.9",  # fairseq would take any, and it must fit torch
        "hydra-core>=1.0.7,<1.1",
        "numpy>=1.26",
        "numba>=0.61",
        "soundfile>=0.13",
        "soxr>=0.5",
        "anyascii>=0.3.2",
        "av>=14.1",
        "pysubs2>=1.8",
        "platformdirs>=4.12",
        "editdistance>=0.8",  # for stock fairseq's own criterion, which does not declare it
        "safetensors>=0.4.3",
        "sentencepiece[protobuf]>=0.2.2",
        "huggingface_hub>=0.34",
        "Jinja2>=3.1",
        "matplotlib>=3.9",
        "psutil>=5.9.4",
        "PyYAML>=6",
        "rapidfuzz>=3.10",
        "regex>=2024.4.16",
        "tokenizers>=0.22,<1",  # 1.0 cannot learn pieces
        "tqdm>=4.66",
        "setuptools>=69",  # Inductor imports it, and an environment made by uv has none
    ],
    extras_require={
        "xla": XLA,
        "tpu": [*XLA, "torch-xla[tpu]==2.9.0"],
        "export": EXPORT,
        "onnx": ONNX,
        "parquet": ["pyarrow>=15"],
        "deepspeed": ["deepspeed", "ninja"],
        "bench": [*ONNX, "jiwer", "optax", "pyarrow", "pympi-ling>=1.71"],
        "dev": [
            "pytest",
            "praatio>=6.2",
            "pympi-ling>=1.71",
            "pytest-xdist",
            "hypothesis",
            # Oracles for the searches. kenlm does not build on Python 3.13.
            'flashlight-text==0.0.7; python_version < "3.13"',
            'kenlm>=0.3; python_version < "3.13"',
            "nbclient",
            "ipykernel",
            "playwright",  # drives the Chromium on PATH, and downloads no browser
            *ONNX,
            "jiwer",
            "pyarrow",
            "tensorboardX",
            "ruff",
            "mypy",
        ],
    },
)
