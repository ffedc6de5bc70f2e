"""Runs a grid of methods, seeds and settings, and summarizes the results."""
