"""Times pyctcdecode. It runs in that library's environment, and imports nothing of ours."""

import json
import logging
import sys
import time

import numpy as np

logging.disable(logging.WARNING)
from pyctcdecode import build_ctcdecoder  # noqa: E402

labels, lm, arrays, trials = json.loads(sys.argv[1])
decoder = build_ctcdecoder(labels, lm)
clips, results = list(np.load(arrays).values()), []
for beam, (alpha, beta, offset) in trials:
    decoder.reset_params(alpha=alpha, beta=beta, unk_score_offset=offset)
    began = time.perf_counter()
    texts = [decoder.decode(clip, beam_width=beam) for clip in clips]
    results.append([texts, time.perf_counter() - began])
print(json.dumps(results))
