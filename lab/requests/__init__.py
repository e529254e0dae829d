"""Requests: what to run, as validated data. Importing them loads no torch."""

from lab.requests.base import Preset, Request, Settings, setting

__all__ = ["Preset", "Request", "Settings", "setting"]
