"""A managed run: USB's training loop with this package's data, hooks, checkpoints and outputs."""

import warnings

# Users cannot act on USB's calls to deprecated parts of torch and timm.
warnings.filterwarnings("ignore", message=r".*(timm\.models\.layers|torch\.cuda\.amp)")

# Importing USB loads the plugin, which must not find a partially imported module of this package.
import semilearn  # noqa: E402, F401
