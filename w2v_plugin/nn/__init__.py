"""What the families of encoders share: packed batches, layers, and the settings of training."""
