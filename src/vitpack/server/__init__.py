"""The HTTP server behind `vitpack serve`."""
