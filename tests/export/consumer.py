"""Uses an export as its library's users do, in an environment without this plugin.

python consumer.py transformers|fairseq MODEL CLIPS.pt RESULTS.pt
"""

import importlib.util
import os
import sys

import torch


def with_transformers(folder, clips):
    from transformers import AutoModelForCTC, AutoProcessor, pipeline

    model, processor = (
        AutoModelForCTC.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
    )
    recognise = pipeline("automatic-speech-recognition", folder, device="cpu")
    for clip in clips:
        inputs = processor(audio=clip.numpy(), sampling_rate=16000, return_tensors="pt")
        yield model(**inputs).logits[0], recognise(clip.numpy())["text"]


def with_fairseq(path, clips):
    from fairseq.checkpoint_utils import load_model_ensemble_and_task
    from fairseq.data.data_utils import post_process

    (model,), cfg, task = load_model_ensemble_and_task([path], {"data": os.path.dirname(path)})
    assert type(model).__name__ == "Wav2VecCtc"
    for clip in clips:
        source = torch.nn.functional.layer_norm(clip, clip.shape) if cfg.task.normalize else clip
        logits = model.eval()(source=source[None], padding_mask=None)["encoder_out"][:, 0]
        labels = logits.argmax(-1).unique_consecutive()
        symbols = task.target_dictionary.string(labels[labels != 0])
        yield logits, post_process(symbols, cfg.criterion.post_process)


if __name__ == "__main__":
    assert not any(map(importlib.util.find_spec, ("w2v_plugin", "_w2v_plugin_hook")))
    library, model_path, clips_path, results_path = sys.argv[1:]
    run = with_transformers if library == "transformers" else with_fairseq
    with torch.no_grad():
        torch.save(list(run(model_path, torch.load(clips_path))), results_path)
