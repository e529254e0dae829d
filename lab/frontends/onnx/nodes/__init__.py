"""Two graphs matched node by node, as regions for the localiser."""
