"""Number formats and accumulators, by themselves."""

from lab import ui
from lab.requests import Formats

ui.page(Formats)
