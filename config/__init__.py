"""Presets and the settings of the SimiS paper."""
