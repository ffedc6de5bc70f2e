extends: cifar10_1500_100.yaml
ulb_imb_ratio: -100
