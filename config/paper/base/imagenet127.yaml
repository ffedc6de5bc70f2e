# The paper's Table 9. The dataset is naturally long-tailed, so num_labels is a total.
extends: common.yaml
dataset: imagenet127
net: resnet50
img_size: 112
batch_size: 256
uratio: 2
optim: SGD
lr: 0.1
lr_schedule: cosine
epoch: 200
num_train_iter: 500000
num_eval_iter: 2500
ema_m: 0.999
num_workers: 4
