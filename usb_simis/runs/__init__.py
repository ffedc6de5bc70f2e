"""The files of a run: its directory, its model file, and its JSON and CSV files."""
