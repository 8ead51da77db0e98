"""Time to accuracy: the error rate that each way of fine-tuning reaches in so many minutes."""
