"""Tiny transformers models, which are both the input and the oracle of these tests."""

import json

import numpy as np
import soundfile
import torch

TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "C"]


def noise(seconds, seed=0, rate=16000):
    """Noise with a loudness of its own, which a leak between clips would carry over."""
    draw = np.random.default_rng(seed)
    return (draw.uniform(0.02, 0.5) * draw.uniform(-1, 1, round(seconds * rate))).astype("f4")


def write_audio(path, seconds=1.0, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, noise(seconds, seed), 16000)
    return path


class Oracle:
    """Writes a model folder, and decodes each clip alone and whole with transformers.

    A `local` model has no attention and no statistics over time, so it looks 0.2 s each way.
    """

    def __init__(self, folder, kind="group"):
        import transformers

        torch.manual_seed(0)
        config = transformers.Wav2Vec2Config(
            vocab_size=len(TOKENS),
            conv_dim=[8] * 7,
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_conv_pos_embeddings=16,
            num_conv_pos_embedding_groups=2,
            feat_extract_norm="group" if kind == "group" else "layer",
            do_stable_layer_norm=kind != "group",
            initializer_range=0.3,
        )
        self.folder = folder
        self.model = transformers.Wav2Vec2ForCTC(config).eval().requires_grad_(False)
        if kind == "local":
            self.model.wav2vec2.encoder.layers[0].attention.out_proj.weight.zero_()
        # Every letter gets a fair share of the frames, and the special symbols none.
        self.model.lm_head.bias -= self.model(torch.tensor(noise(2))[None]).logits[0].mean(0)
        self.model.lm_head.bias[1:4] = -20
        self.model.save_pretrained(folder)
        (folder / "vocab.json").write_text(json.dumps({t: i for i, t in enumerate(TOKENS)}))
        self.tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
        self.extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=kind == "layer")
        self.tokenizer.save_pretrained(folder)
        self.extractor.save_pretrained(folder)

    def log_probs(self, audio):
        if not isinstance(audio, np.ndarray):
            audio = soundfile.read(audio, dtype="float32")[0]
        values = self.extractor(audio, sampling_rate=16000, return_tensors="pt").input_values
        return self.model(values).logits[0].log_softmax(-1).numpy()

    def words(self, audio):
        """Each word, with its start and end in seconds."""
        decoded = self.tokenizer.decode(self.log_probs(audio).argmax(1), output_word_offsets=True)
        offsets = decoded.word_offsets
        return [(w["word"], w["start_offset"] / 50, w["end_offset"] / 50) for w in offsets]

    def text(self, audio):
        return " ".join(word for word, _, _ in self.words(audio))
