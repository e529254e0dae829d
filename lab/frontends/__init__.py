"""Front ends. Each supplies the facts on one kind of candidate, and decides nothing."""
