extends: base/classic.yaml
dataset: stl10
num_labels: 150
lb_imb_ratio: 10
