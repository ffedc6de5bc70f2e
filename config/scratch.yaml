# A small net trained from random weights. It requires no download, and takes a few minutes on two cores.
imb_algorithm: simis_plus
net: small_cnn
img_size: 32
num_train_iter: 3000
epoch: 10
batch_size: 32
uratio: 2
lr: 0.03
lr_schedule: cosine
weight_decay: 2e-3
ema_m: 0.999
num_log_iter: 100
num_eval_iter: 600
eval_batch_size: 256
num_workers: 0
# With USB's defaults, these methods would still be in warm-up at the end of a run of this length.
darp_warmup_epochs: 4
tras_warmup_epochs: 1
daso_num_pretrain_iter: 100
num_wu_iter: 100
simpro_tau: 1  # The default, 2, overcorrects a net that is trained for so few steps.
when:
  crest: {crest_pro_dist_align: False}
  foc: {imb_algorithm: None, optim: AdamW, lr: 1e-3, weight_decay: 0, ema_m: 0.95}
