"""The sizes past which input is refused. docs/reliability.md lists them."""

PIXELS = 120_000_000
IMAGE_BYTES = 1_000_000_000
INPUT_SIZE = 2048  # Pixels across, as a net takes them.
CLASSES = 10_000
TABLE_BYTES = 500_000_000
ROWS = 5_000_000
COLUMNS = 16_384
CELL = 100_000
YAML_BYTES = 1_000_000
YAML_DEPTH = 20
YAML_VALUES = 100_000
EXTENDS = 20
