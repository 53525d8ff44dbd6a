"""The store: a folder of Parquet parts and a manifest. docs/store.md defines the format."""
