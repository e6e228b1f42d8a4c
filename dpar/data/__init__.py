"""The loader, and one reader for each file format."""
