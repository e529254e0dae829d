"""A converted or quantised checkpoint, held against its source."""

from lab import ui
from lab.requests import Weights

ui.page(Weights)
