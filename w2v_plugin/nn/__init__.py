"""The network as ordinary PyTorch. Nothing here imports fairseq.

This module imports nothing, so that `architecture` is usable without loading torch.
"""
