extends: vit_cifar100_50_10.yaml
ulb_imb_ratio: -10
