"""What to change, for each cause whose own entry does not say."""

_AS_REFERENCE = "Do that step as the reference does."
_AT_THAT_PLACE = "Look at the indexing, the tiles and the masks that reach those places."
_CONVENTION = "Convert the setting to this framework's convention."

FIXES = {
    # Range and precision.
    "overflow": "Keep that step in a wider format, or scale its inputs down.",
    "underflow": "Scale those values up, or keep them in a format with more range.",
    "undefined": "Guard that op against the inputs on which it has no value.",
    "nan": "Find the first op that makes one; a 0/0 or an inf - inf is the usual source.",
    "saturation": "Widen the range or the accumulator that clips.",
    "coarser_arithmetic": "Remove the narrower cast, or declare the arithmetic that it implies.",
    "unstable": "Keep that op in a wider format, or use a stable form of it.",
    "dtype_dependent": "Look for a branch on the dtype, or a step that cancels, and widen it.",
    # Gradients.
    "missing_gradient": "Remove the detach or no_grad on its path, or return it from backward.",
    "backward": "Compare the backward pass with torch.autograd.gradcheck.",
    "upstream_gradient_ignored": "Multiply by the gradient that backward is given.",
    # Observations.
    **dict.fromkeys(("one_channel", "one_element", "one_stretch", "zeroed"), _AT_THAT_PLACE),
    "borders": "Compare the two sides' padding.",
    "constant_factor": "Look for a scale or a divisor that only one side has.",
    "constant_offset": "Look for a bias or a zero point that only one side has.",
    "toward_zero": "See whether a conversion truncates where it should round.",
    **dict.fromkeys(("shift", "reversal", "transposition"), "Compare the two sides' indexing."),
    "first_token": "Look for what begins there: a window, a chunk, a cache or a packed sequence.",
    "shape": "Bring both tensors to one shape.",
    "unknown": "Narrow it down: check a smaller part.",
    # ONNX.
    "attribute": "Set it as the reference has it, and export again.",
    "weight": "Export or convert that tensor again from the reference's.",
    "structure": "Export that part again, with the reference's ops.",
    "optimisation": "Lower the runtime's optimisation level, and report the node to its makers.",
    # Training.
    "loss_scale": "Lower the loss scale, or make it dynamic.",
    "stall": "Keep master weights in fp32, or round updates stochastically.",
    "optimiser_state": "Keep the optimiser's state in fp32.",
    "skipped_steps": "Start from a lower loss scale, or let it grow more slowly.",
    "stale_weights": "Save the model again after training.",
    # The ops' known mistakes.
    "epsilon": "Use the reference's epsilon.",
    **dict.fromkeys(("momentum", "momentum_direction", "observer_direction"), _CONVENTION),
    **dict.fromkeys(("huber", "sigma", "threshold"), _CONVENTION),
}


def fix_for(name: str) -> str:
    """The text of any other cause says which step is done otherwise."""
    return FIXES.get(name, _AS_REFERENCE)
