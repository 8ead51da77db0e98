"""Connectionist temporal classification for CPU, CUDA, XLA and compiled graphs."""

from w2v_plugin.ctc.functional import ctc_loss

__all__ = ["ctc_loss"]
