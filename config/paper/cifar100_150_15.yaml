extends: cifar100_150_10.yaml
lb_imb_ratio: 15
ulb_imb_ratio: 15
