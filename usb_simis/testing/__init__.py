"""The contract suite for methods, which needs pytest. docs/extending.md shows how to run it."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.contract")

from .contract import MethodContract  # noqa: E402

__all__ = ["MethodContract"]
