# simis_plus on a long-tailed split of AG News, in USB's format, with USB's settings for BERT.
imb_algorithm: simis_plus
dataset: ag_news
num_classes: 4
num_labels: 100
lb_imb_ratio: 10
net: bert_base_uncased
optim: AdamW
lr: 5e-5
lr_schedule: cosine
layer_decay: 0.65
batch_size: 8
ema_m: 0.0
epoch: 100
num_train_iter: 102400
num_warmup_iter: 5120
num_log_iter: 256
num_eval_iter: 2048
