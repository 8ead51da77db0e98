"""Manifests, audio, text, shape planning and packing."""
