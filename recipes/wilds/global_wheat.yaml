# WILDS's GlobalWheat, with five sessions to an update as in the DGSAM paper. Give --data_dir. WILDS's baseline is a
# Faster R-CNN, which Transformers lacks. This DETR finds at most 100 heads in an image, and is not tuned.
model_name_or_path: facebook/detr-resnet-50
dataset_name: global_wheat
split_column: split
method: dgsam
domains_per_step: 5
per_domain_batch_size: 2
learning_rate: 1e-5
head_learning_rate: 1e-4
weight_decay: 1e-4
max_grad_norm: 0.1
num_train_epochs: 50
eval_strategy: epoch
save_strategy: epoch
save_total_limit: 2
load_best_model_at_end: true
metric_for_best_model: detection_accuracy
output_dir: runs/global_wheat
