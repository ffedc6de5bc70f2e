extends: cifar10_500_100.yaml
lb_imb_ratio: 150
ulb_imb_ratio: 150
