"""Training runs side by side, and the verdict on how they part."""
