extends: stl10_150_10.yaml
lb_imb_ratio: 20
