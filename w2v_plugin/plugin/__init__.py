"""All that knows fairseq. Importing it registers the task, the criterion and the model."""

from w2v_plugin.plugin import criterion, model, patches, task

__all__ = ["criterion", "model", "task"]

patches.patch_training()
