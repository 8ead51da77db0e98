"""wav2vec 2.0 and HuBERT. `config` is usable without loading torch, so this imports nothing."""
