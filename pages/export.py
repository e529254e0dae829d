"""The ONNX export page."""

from lab import ui
from lab.requests import Export

ui.page(Export)
