"""A frozen pretrained backbone, its cached features, and the prototype classifier that is fitted to them."""
