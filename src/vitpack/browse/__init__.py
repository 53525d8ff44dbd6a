"""`vitpack browse`: a read-only page for one store, on the standard library's HTTP server."""
