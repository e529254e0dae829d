"""One model against itself, run in other ways."""

from lab import ui
from lab.requests import Consistency

ui.page(Consistency)
