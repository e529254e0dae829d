"""Figures and reports, drawn from a Result alone."""

from lab.report.documents import render, write

__all__ = ["render", "write"]
