"""A residual block, unfused and fused."""

from lab import ui
from lab.requests import ResidualBlock

ui.page(ResidualBlock)
