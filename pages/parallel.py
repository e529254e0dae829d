"""A training step on several ranks, beside one device."""

from lab import ui
from lab.files.local import listing
from lab.requests import Parallel

folders = [path.parent.as_posix() for path in listing("step-rank-0.safetensors")]
ui.page(Parallel, offers={"folder": folders})
