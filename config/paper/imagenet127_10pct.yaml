extends: base/imagenet127.yaml
num_labels: 128101
