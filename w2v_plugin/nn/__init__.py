"""What the families of encoders share: the layout, attention, masking and small layers."""
