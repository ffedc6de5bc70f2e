"""USB's weak and strong views, computed for a batch at a time."""
