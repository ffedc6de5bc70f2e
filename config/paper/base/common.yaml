# The settings common to all of the paper's tables. The base algorithm is FixMatch unless `algorithm` names another.
imb_algorithm: simis
include_lb_to_ulb: False
seed: 0
weight_decay: 5e-4
eval_batch_size: 256
num_log_iter: 256
num_eval_iter: 1024
use_tensorboard: True
# The paper gives no settings for the other methods. These are the values in USB's configs that differ from its defaults.
cossl_warm_epoch: 200
cossl_tfe_warm_epoch: 10
when:
  crest: {crest_pro_dist_align: False}
  freematch: {ent_loss_ratio: 0.001}
  remixmatch: {ulb_loss_ratio: 1.5}
