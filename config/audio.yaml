# simis_plus on a long-tailed split of UrbanSound8K, in USB's format.
extends: text.yaml
dataset: urbansound8k
num_classes: 10
net: wave2vecv2_base
layer_decay: 0.75
weight_decay: 2e-5
