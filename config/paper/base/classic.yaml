# The paper's Table 7.
extends: common.yaml
net: wrn_28_2
img_size: 32
batch_size: 64
uratio: 2
optim: SGD
lr: 0.03
lr_schedule: constant
epoch: 256
num_train_iter: 262144
ema_m: 0.999
when:
  remixmatch: {uratio: 1}
