"""The layers that `convert` makes."""
