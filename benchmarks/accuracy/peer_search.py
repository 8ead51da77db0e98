"""Times pyctcdecode. It runs in that library's environment, and imports nothing of ours."""

import json
import logging
import sys
import time

import numpy as np

logging.disable(logging.WARNING)
from pyctcdecode import build_ctcdecoder  # noqa: E402

labels, lm, arrays, beam, (alpha, beta, offset) = json.loads(sys.argv[1])
decoder = build_ctcdecoder(labels, lm, alpha=alpha, beta=beta, unk_score_offset=offset)
clips = list(np.load(arrays).values())
began = time.perf_counter()
texts = [decoder.decode(clip, beam_width=beam) for clip in clips]
print(json.dumps([texts, time.perf_counter() - began]))
