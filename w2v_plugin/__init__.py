"""Fine-tune wav2vec 2.0 with CTC as one static graph. docs/api.md lists the public names."""

__version__ = "0.1.0"
