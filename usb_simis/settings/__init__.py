"""The schemas of the settings, their YAML files, and the rules that merge and validate them."""
