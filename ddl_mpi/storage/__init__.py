"""The package's own file formats, written atomically."""
