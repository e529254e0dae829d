"""The pieces that pages are made of. Most pages are one call of `page`."""

from lab.ui.forms import address_of, form
from lab.ui.layout import heading, page, show
from lab.ui.notices import plain_errors
from lab.ui.running import run

__all__ = ["address_of", "form", "heading", "page", "plain_errors", "run", "show"]
