# Clusters and ambiguity on SYN-CE: shapes from circle to ellipse, in any hue. Only unambiguous ones are labeled.
extends: scratch.yaml
algorithm: fixmatch_foc
imb_algorithm: None
dataset: syn_ce
symmetry: all
num_train_iter: 800
num_eval_iter: 400
ema_m: 0.95
