dataset_name: domain_net
test_domain: sketch
max_steps: 15001
eval_steps: 500
save_steps: 500
