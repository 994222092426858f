"""Training: the resolved plan, samples and batches, the training loop, losses and checkpoints."""
