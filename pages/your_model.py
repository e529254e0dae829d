"""A whole model, layer by layer."""

from lab import ui
from lab.requests import YourModel

ui.page(YourModel)
