"""All that knows fairseq. Importing it registers the task, the criterion and the model.

A user dir subclasses them and their options: see docs/extending.md.
"""

from w2v_plugin.plugin.criterion import StaticCtcCriterion
from w2v_plugin.plugin.model import StaticWav2VecCtc
from w2v_plugin.plugin.options import CriterionConfig, ModelConfig, TaskConfig
from w2v_plugin.plugin.task import StaticAudioFinetuningTask

__all__ = [
    "CriterionConfig",
    "ModelConfig",
    "StaticAudioFinetuningTask",
    "StaticCtcCriterion",
    "StaticWav2VecCtc",
    "TaskConfig",
]
