"""Pure functions of tensors and arrays, with no dependency on USB."""
