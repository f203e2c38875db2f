"""PyTorch support. Nothing here is imported until a model is passed in."""
