extends: base/classic.yaml
dataset: cifar10
num_labels: 500
ulb_num_labels: 4000
lb_imb_ratio: 100
ulb_imb_ratio: 100
