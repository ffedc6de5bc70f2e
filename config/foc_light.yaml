# FOC with no warm-up, mutual information or repetition. It accepts any batch size, and uses no unlabeled images.
algorithm: foc
foc_warmup: 0
foc_mi: 0
foc_repeat: 1
