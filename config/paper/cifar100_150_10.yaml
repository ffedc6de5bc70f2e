extends: base/classic.yaml
dataset: cifar100
daso_T_dist: 0.3
num_labels: 150
ulb_num_labels: 300
lb_imb_ratio: 10
ulb_imb_ratio: 10
