"""The registry of encoder families.

To add one, write a module beside this one (`wavlm` is a short example), give it a row in
`FAMILIES`, name it in the message of `conversion.unsupported`, and write its recipe,
`config/FAMILY.yaml`, which `run/recipe.py` finds by that name.
"""

from __future__ import annotations

from typing import NamedTuple

from w2v_plugin.encoders.architecture import BaseArchitecture, Wav2VecArchitecture
from w2v_plugin.encoders.conversion import Converter
from w2v_plugin.encoders.encoder import Encoder
from w2v_plugin.encoders.granite import Granite, GraniteArchitecture, GraniteConverter
from w2v_plugin.encoders.mms import Mms, MmsArchitecture, MmsConverter
from w2v_plugin.encoders.omnilingual import (
    Omnilingual,
    OmnilingualArchitecture,
    OmnilingualConverter,
)
from w2v_plugin.encoders.parakeet import Parakeet, ParakeetArchitecture, ParakeetConverter
from w2v_plugin.encoders.w2v_bert import Bert, BertArchitecture, BertConverter
from w2v_plugin.encoders.wav2vec2 import Wav2Vec, Wav2VecConverter
from w2v_plugin.encoders.wavlm import WavLm, WavLmArchitecture, WavLmConverter


class Family(NamedTuple):
    title: str  # in messages
    architecture: type[BaseArchitecture]
    encoder: type[Encoder]
    converter: type[Converter]


# A transformers model belongs to the first family whose `Converter.recognises` it.
FAMILIES = {
    family.architecture.family: family
    for family in (
        Family("MMS with adapters", MmsArchitecture, Mms, MmsConverter),
        Family("wav2vec 2.0", Wav2VecArchitecture, Wav2Vec, Wav2VecConverter),
        Family("Omnilingual CTC", OmnilingualArchitecture, Omnilingual, OmnilingualConverter),
        Family("WavLM", WavLmArchitecture, WavLm, WavLmConverter),
        Family("w2v-BERT 2.0", BertArchitecture, Bert, BertConverter),
        Family("Parakeet CTC", ParakeetArchitecture, Parakeet, ParakeetConverter),
        Family("Granite turbo CTC", GraniteArchitecture, Granite, GraniteConverter),
    )
}


def converter_for(architecture: BaseArchitecture) -> Converter:
    """Returns the converter between a model of this architecture and transformers."""
    return FAMILIES[architecture.family].converter(architecture)
