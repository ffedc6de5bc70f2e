# simis_plus on a long-tailed split of scikit-learn's digits: 40 labels for the first class, and 4 for the last.
extends: scratch.yaml
dataset: digits
img_size: 16
num_labels: 40
lb_imb_ratio: 10
ulb_num_labels: 100
ulb_imb_ratio: 2
num_train_iter: 600
epoch: 6
num_eval_iter: 200
