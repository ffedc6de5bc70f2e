# A linear head on DINOv2's cached features. The first run embeds the images, and later runs take seconds.
extends: scratch.yaml
net: timm/vit_small_patch14_dinov2.lvd142m
freeze_backbone: True
img_size: auto
symmetry: auto
num_train_iter: 2000
batch_size: 64
lr: 0.02
weight_decay: 5e-4
num_log_iter: 200
num_eval_iter: 400
eval_batch_size: 4096
when:
  remixmatch: {rot_loss_ratio: 0}  # Cached features cannot be rotated.
  foc: {lr: 3e-3, weight_decay: 0, foc_heads_lr: 3e-3}
