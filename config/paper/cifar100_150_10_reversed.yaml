extends: cifar100_150_10.yaml
ulb_imb_ratio: -10
