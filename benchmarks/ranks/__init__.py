"""Training steps on two real gloo ranks, right and with planted faults."""
