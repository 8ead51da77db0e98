"""Sizes beyond which input is refused. Each lies far above real use; docs/data.md lists them."""

MAX_LINE_BYTES = 1 << 20  # an hour of speech takes about a tenth of this as spaced letters
MAX_CLIP_SECONDS = 2 * 3600  # of audio that is held whole; streams have no limit
MAX_SYMBOLS = 100_000
MIN_SAMPLE_RATE = 1000  # a damaged header with a tiny rate would be resampled to gigabytes
MAX_TEXT_BYTES = 400_000_000  # for `w2v lm`: about 70 million words
MAX_ORDER = 6  # of an n-gram model; KenLM is built for no more
MAX_ALIGNED_CHARACTERS = 2_000_000  # of one text: some 40 hours of speech
