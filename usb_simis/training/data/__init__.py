"""The datasets and loaders of a managed run."""
