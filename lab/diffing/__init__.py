"""The rules by which `diff` judges arrays when the code that made them is unknown."""
