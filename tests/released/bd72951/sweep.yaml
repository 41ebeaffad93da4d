output_dir: sweep
recipe: {model_name_or_path: base, dataset_name: pictures.zip, per_domain_batch_size: 2, max_steps: 2, use_cpu: true}
methods: {sam: {grid: {rho: [0.2]}}}
test_domains: [photo]
