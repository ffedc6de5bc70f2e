extends: base/classic.yaml
dataset: cifar10
num_labels: 1500
ulb_num_labels: 3000
lb_imb_ratio: 100
ulb_imb_ratio: 100
