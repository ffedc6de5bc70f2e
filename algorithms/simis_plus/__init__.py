"""The `simis_plus` method."""
