# A linear probe on frozen features: the first thing to try. Give --dataset_name and --output_dir.
model_name_or_path: facebook/dinov2-small
head_init: probe
trainable: none
per_device_eval_batch_size: 32
