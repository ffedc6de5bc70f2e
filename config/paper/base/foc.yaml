algorithm: foc
# From the supplement. Its batch size of 390 is 130 images, each repeated three times.
batch_size: 65
uratio: 1
foc_repeat: 3
foc_unlabeled: 0.5
foc_plateau: 100
symmetry: mirror
# From the authors' code.
optim: AdamW
weight_decay: 0
lr: 1e-4
lr_schedule: constant
foc_heads_lr: 1e-3
# Chosen by this project. An epoch is about one pass over STL-10's labeled images.
epoch: 1000
num_train_iter: 80000
num_eval_iter: 400
num_log_iter: 80
foc_warmup: 0.4
foc_heads_only: 0.1
img_size: 96
ema_m: 0.0
eval_batch_size: 256
