"""The order in which `--help` and the reference list the settings."""

_NAMES = {
    "What most runs need": """model_name_or_path dataset_name domain_column label_column test_domain group_column
        method averaging head_init per_domain_batch_size""",
    "Reading the data": """task layout data_dir dataset_config_name dataset_split text_column text_pair_column
        image_column audio_column as_arrays channel_axis box_format encoding decimal_mark merge_names check_images
        skip_unreadable""",
    "Splitting and sampling": """validation_fraction stratify split_column independent_rows skip_domain
        max_rows_per_domain max_held_out_rows held_out_rows domain_ratio domains_per_step class_balanced""",
    "The method": "method_kwargs rho method_start objective objective_kwargs averaging_kwargs coupled_weight_decay",
    "What trains": """trainable head_learning_rate layer_decay warm_start_steps probe_penalty probe_rows_per_domain
        class_prompt pooling head_dropout model_dropout drop_last_stage interpolate lora_r lora_alpha lora_dropout
        lora_target_modules merge_adapter freeze_batchnorm normalize_by_domain batchnorm_batches""",
    "Inputs and augmentation": """image_size center_crop random_crop random_flip random_color random_turns
        random_rotation random_stain stain_strength zoom_strength max_length max_seconds random_speed""",
    "Scores and decisions": """positive_class min_sensitivity calibrate choose_thresholds temperature thresholds
        worst_group_column evaluate_modules evaluate_kwargs score_checkpoints score_adapted""",
    "Time": "max_train_seconds sort_by_length join_domains tune_model cuda_graphs",
    "Outputs": "overwrite_output_dir hide_domain_names keep_outputs log_head_gradients sweep_job",
}
FIELD_GROUPS = {title: names.split() for title, names in _NAMES.items()}
