"""Fuzzy Overclustering, and overclustering heads for any base algorithm."""
