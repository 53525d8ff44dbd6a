"""The store: Parquet parts and a manifest. docs/reference/store-format.md defines the format."""
