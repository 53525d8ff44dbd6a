"""Loading a model, and its methods."""
