# An ensemble of frozen DINOv2 and a fine-tuned ResNet, which predicts and selects the images that SimiS adds.
extends: scratch.yaml
net: timm/resnet18.a1_in1k@3
img_size: 64
frozen_net: timm/vit_small_patch14_dinov2.lvd142m
frozen_size: auto
symmetry: auto
crop_ratio: 0.94
num_train_iter: auto
num_warmup_iter: auto
num_eval_iter: auto
epoch: 5
batch_size: 64
uratio: 1
optim: AdamW
lr: 3e-3
lr_schedule: linear
weight_decay: 0.05
ema_m: 0.98
la_smoothing: 0.1
eval_batch_size: 64
darp_warmup_epochs: 2
simis_share: 0.7
simis_repeat: 3
simis_balance: 0.5
when:
  # On a CPU, supervised steps on the expanded set gain more accuracy per second than FixMatch's steps.
  simis: {algorithm: supervised}
  simis_la: {algorithm: supervised}
  simis_plus: {algorithm: supervised}
