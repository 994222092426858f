"""Training on pseudo-labels: distillation from a teacher, and self-training with a moving average."""
