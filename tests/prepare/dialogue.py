"""Two speakers whose sounds can be told apart, sample by sample."""

import numpy as np
import soundfile

RATE = 16000
ANA, BEN, ROOM = np.random.default_rng(0).integers(-9000, 9000, (3, 6 * RATE)).astype("i2") & ~1
# They speak at the very same time, which is no conflict on two microphones.
TURNS = {"ana": [(1, 2, "one")], "ben": [(1, 2, "two")]}
APART = {"one": ANA[RATE : 2 * RATE], "two": BEN[RATE : 2 * RATE]}
MIX = (ANA // 2 + BEN // 2)[RATE : 2 * RATE]
ALL = ("--valid-share", 0)


def record(path, *channels):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.stack(channels, 1), RATE, format="wav")
