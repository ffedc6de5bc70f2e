"""The hooks that every managed run has."""
