"""An inference engine's log-probs, token by token."""

from lab import ui
from lab.requests import Logprobs

ui.page(Logprobs)
