"""The app's pages: their addresses, and what each is for."""

from typing import NamedTuple

# The menu's sections: what the user has come to do.
MODEL = "Check a model"
OP = "Check an op"
TRAINING = "Check training"
PRECISION = "Choose a precision"
FILES = "Look at files"
SECTIONS = (MODEL, OP, TRAINING, PRECISION, FILES)


class Entry(NamedTuple):
    """A page as the menu and the home page offer it."""

    address: str
    title: str
    icon: str
    question: str
    section: str = MODEL

    @property
    def script(self) -> str:
        """Its file, from the folder of `app.py`."""
        return f"pages/{self.address}.py"


PAGES = {  # by the kind of request that each runs
    "your_model": Entry(
        "your_model",
        "Your model",
        ":material/layers:",
        "In which layer does a model, a port or another engine go wrong, and at which token?",
    ),
    "consistency": Entry(
        "consistency",
        "Consistency",
        ":material/compare_arrows:",
        "Does a model give the same numbers batched, padded, packed and cached, or does it leak?",
    ),
    "logprobs": Entry(
        "logprobs",
        "Log-probs",
        ":material/format_color_text:",
        "Are an inference engine's log-probs the model's, and if not, from which token and why?",
    ),
    "conv_bn_fold": Entry(
        "conv_bn_fold",
        "Conv-BN fold",
        ":material/merge:",
        "Does folding a batch norm into its convolution, and quantising it, change the result?",
        OP,
    ),
    "residual_block": Entry(
        "residual_block",
        "Residual block",
        ":material/alt_route:",
        "What does fusing a ResNet block do to its output and gradients?",
        OP,
    ),
    "smooth_l1": Entry(
        "smooth_l1",
        "Smooth L1",
        ":material/show_chart:",
        "Do two frameworks mean the same loss, and does it survive half precision?",
        OP,
    ),
    "export": Entry(
        "export",
        "Export",
        ":material/account_tree:",
        "Does an ONNX file compute what the model did, and if not, which node is wrong?",
        OP,
    ),
    "weights": Entry(
        "weights",
        "Weights",
        ":material/compress:",
        "Is a converted or quantised checkpoint right, and what does its format cost?",
    ),
    "plan": Entry(
        "plan",
        "Plan",
        ":material/tune:",
        "Which layers must stay wide, so that the rest can run in int8, int4 or fp16?",
        PRECISION,
    ),
    "training": Entry(
        "training",
        "Training",
        ":material/trending_down:",
        "Does a small error in each step vanish, or does it wreck the run?",
        TRAINING,
    ),
    "parallel": Entry(
        "parallel",
        "Parallel step",
        ":material/hub:",
        "Does a step on several ranks give one device's gradients, and if not, which rank errs?",
        TRAINING,
    ),
    "diff": Entry(
        "your_tensors",
        "Your tensors",
        ":material/difference:",
        "How do two dumps of tensors differ, and what does the error look like?",
        FILES,
    ),
    "formats": Entry(
        "formats",
        "Formats",
        ":material/straighten:",
        "Which number format holds this tensor, and what does an accumulator lose?",
        PRECISION,
    ),
    "sweep": Entry(
        "sweep",
        "Sweep",
        ":material/grid_on:",
        "Over many sizes, arithmetics and seeds, where does it break?",
        OP,
    ),
}
SAVED_RUN = Entry(
    "open",
    "Open",
    ":material/folder_open:",
    "Open a saved run or a request file, and run it again.",
    FILES,
)


def menu() -> dict[str, list[Entry]]:
    """Every page, under its section."""
    pages = [*PAGES.values(), SAVED_RUN]
    return {section: [page for page in pages if page.section == section] for section in SECTIONS}
