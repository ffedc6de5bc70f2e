extends: vit_food101_250_25.yaml
lb_imb_ratio: 50
ulb_imb_ratio: 50
