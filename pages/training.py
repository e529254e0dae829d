from lab import ui
from lab.requests import Training

ui.page(Training)
