extends: cifar10_1500_100.yaml
lb_imb_ratio: 150
ulb_imb_ratio: 150
