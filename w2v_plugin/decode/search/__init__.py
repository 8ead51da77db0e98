"""The beam searches, with language models and hot words."""
