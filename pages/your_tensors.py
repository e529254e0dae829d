"""Two dumps of tensors, compared."""

from lab import ui
from lab.requests import Diff

ui.page(Diff)
