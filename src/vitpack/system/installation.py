"""Which of the two distributions this package came in."""


def distribution() -> tuple[str, str]:
    """Its name and version."""
    from importlib import metadata  # slow to import

    try:
        return "vitpack", metadata.version("vitpack")
    except metadata.PackageNotFoundError:
        return "vitpack-lean", metadata.version("vitpack-lean")
