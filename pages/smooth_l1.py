"""The smooth L1 loss in each framework's convention."""

from lab import ui
from lab.requests import SmoothL1

ui.page(SmoothL1)
