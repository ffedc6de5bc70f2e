# The paper's Table 8, with USB's warm-up.
extends: common.yaml
use_pretrain: True
batch_size: 16
uratio: 1
optim: AdamW
layer_decay: 0.5
lr_schedule: cosine
num_warmup_iter: 5120
epoch: 200
num_train_iter: 204800
ema_m: 0.0
eval_batch_size: 64
