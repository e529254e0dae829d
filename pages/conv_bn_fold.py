"""A convolution and its batch norm, apart and folded."""

from lab import ui
from lab.requests import ConvBnFold

ui.page(ConvBnFold)
