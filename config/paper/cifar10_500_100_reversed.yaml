extends: cifar10_500_100.yaml
ulb_imb_ratio: -100
