"""Activations that another engine wrote out, as a candidate."""
