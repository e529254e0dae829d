"""Torch code as a tape of aten ops, and the tensors that its layers pass on."""
