"""A training step that was spread over ranks and micro-batches, beside one device."""
