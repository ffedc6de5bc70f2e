"""Patches for the cases in which USB would crash or do nothing."""
