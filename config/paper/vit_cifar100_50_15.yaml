extends: vit_cifar100_50_10.yaml
lb_imb_ratio: 15
ulb_imb_ratio: 15
