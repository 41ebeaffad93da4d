# WILDS's PovertyMap, with five countries to an update as in the DGSAM paper. Give --data_dir. The other folds are
# --split_column fold_b to fold_e. The paper states no settings: these are not tuned, and follow WILDS's baseline with
# three differences. The rate falls linearly to zero, where WILDS multiplies it by 0.96 after each epoch; an update has
# 65 rows, not 64; and the network starts from ImageNet's weights, not from random ones.
model_name_or_path: timm/resnet18.a1_in1k
dataset_name: poverty_map
split_column: fold_a
worst_group_column: urban
method: dgsam
domains_per_step: 5
per_domain_batch_size: 13
learning_rate: 1e-3
num_train_epochs: 200
freeze_batchnorm: false
normalize_by_domain: false
random_crop: false
eval_strategy: epoch
save_strategy: epoch
save_total_limit: 2
load_best_model_at_end: true
metric_for_best_model: worst_group_pearson
output_dir: runs/poverty_map-fold_a
