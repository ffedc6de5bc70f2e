"""The datasets that this package registers."""
