"""The back ends on PyTorch, and the definitions of the narrow number formats."""
