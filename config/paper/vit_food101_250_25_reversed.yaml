extends: vit_food101_250_25.yaml
ulb_imb_ratio: -25
