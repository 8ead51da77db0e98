"""Model files in and out. Nothing here imports fairseq or runs code from a file."""

from w2v_plugin.checkpoints.checkpoint import Checkpoint
from w2v_plugin.checkpoints.load import load_checkpoint

__all__ = ["Checkpoint", "load_checkpoint"]
