# ERM with weight averaging, which no other method has clearly beaten in equal time: see docs/results.md.
#   hf-dgsam train recipes/recommended.yaml --dataset_name my_images --model_name_or_path timm/resnet18.a1_in1k
# Suit the learning rate to your model, and raise max_steps until source validation has levelled off by half of the run.
# To try DGSAM, add: --method dgsam --method_start 0.5 --rho auto --method_kwargs '{"scale": "mean"}'
method: erm
averaging: swa
averaging_kwargs: {start: 0.5}
max_steps: 2400
learning_rate: 1e-4
lr_scheduler_type: constant_with_warmup
warmup_steps: 30
weight_decay: 0.05
eval_strategy: steps
eval_steps: 0.125
output_dir: runs/recommended
