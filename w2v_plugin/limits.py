"""Sizes beyond which input is refused. Each lies far above real use; docs/data.md lists them."""

MAX_LINE_BYTES = 1 << 20  # an hour of speech takes about a tenth of this as spaced letters
MAX_CLIP_SECONDS = 2 * 3600  # of audio that is held whole; streams have no limit
MAX_SYMBOLS = 100_000
MIN_SAMPLE_RATE = 1000  # a damaged header with a tiny rate would be resampled to gigabytes
