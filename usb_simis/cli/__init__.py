"""The command-line interface: argument parsing, the commands, and the printing of their results."""
