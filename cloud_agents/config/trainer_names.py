"""What other trainers call the settings, and what to write for their other keys.

They are Hugging Face's Trainer, TRL, PEFT, Axolotl, LLaMA-Factory and ms-swift.
"""

from cloud_agents.config.fields import untyped

SAME_MEANING = {
    "base_model": "model_id",
    "block_size": "max_length",
    "chat_template_path": "chat_template",
    "cutoff_len": "max_length",
    "default_system": "system_prompt",
    "default_system_message": "system_prompt",
    "dataset_name": "data",
    "dataset_text_field": "columns.text",
    "lora.lora_alpha": "lora.alpha",
    "lora.lora_dropout": "lora.dropout",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "lora_r": "lora.r",
    "additional_target": "lora.modules_to_save",
    "lora_modules_to_save": "lora.modules_to_save",
    "lora_rank": "lora.r",
    "lora_target": "lora.target_modules",
    "peft_use_rslora": "lora.use_rslora",
    "sequence_len": "max_length",
    "split_dataset_ratio": "eval_fraction",
    "system": "system_prompt",
    "tokenizer_config": "tokenizer",
    "tokens": "special_tokens",
    "use_rslora": "lora.use_rslora",
    "val_set_size": "eval_fraction",
    "val_size": "eval_fraction",
    "lora_target_modules": "lora.target_modules",
    "lr_scheduler_type": "lr_scheduler",
    "max_completion_length": "max_new_tokens",
    "num_generations": "grpo.num_generations",
    "max_tool_calling_iterations": "grpo.max_tool_rounds",
    "teacher_model_name_or_path": "distill.teacher",
    "pref_beta": "dpo.beta",
    "reward_funcs": "rewards",
    "max_eval_samples": "max_eval_examples",
    "max_seq_length": "max_length",
    "model_name_or_path": "model_id",
    "num_train_epochs": "num_epochs",
    "optim": "optimizer",
    "tokenizer_name": "tokenizer",
    "train_file": "data",
    "validation_file": "eval_data",
}
# For some values, these keys mean settings of ours. For any other they get their advice.
_LORA: dict[str, object] = {"lora": {}}
_FULL: dict[str, object] = {"lora": None}
_NF4: dict[str, object] = {"quantization": "nf4"}
_METHODS: dict[object, dict[str, object]] = {
    "lora": _LORA,
    "qlora": _LORA | _NF4,
    "full": _FULL,
    None: _FULL,
}
_SWITCHES: dict[str, dict[object, dict[str, object]]] = {
    "bf16": {True: {"precision": "bf16"}, False: {}, "auto": {}, None: {}},
    "fp16": {True: {"precision": "fp16"}, False: {}, "auto": {}, None: {}},
    "load_in_4bit": {True: _NF4, False: {}},
    "quantization_bit": {4: _NF4, None: {}},
    "load_in_8bit": {False: {}},
    "lora_target_linear": {True: {"lora.target_modules": "all-linear"}, False: {}},
    "stage": {"sft": {}, "pt": {}, "dpo": {"objective": "dpo"}},
    **dict.fromkeys(("adapter", "finetuning_type", "train_type", "tuner_type"), _METHODS),
}

_SAME_VALUES: dict[str, dict[object, object]] = {
    "optimizer": {"adamw_torch": "adamw", "adamw_torch_fused": "adamw"},
    "lr_scheduler": {"constant_with_warmup": "constant"},
    "max_steps": {-1: None},
    "export_dtype": {
        "float32": "fp32",
        "bfloat16": "bf16",
        "float16": "fp16",
        "f16": "fp16",
        "f32": "fp32",
    },
    "report_to": {"none": None, "tensorboard": None},
    "lora.target_modules": {"all": "all-linear"},
    "chat_template": {"tokenizer_default": None},
}
_ADVICE = {
    ("per_device_train_batch_size", "per_gpu_train_batch_size", "micro_batch_size"): (
        "The global batch never depends on the devices here. Write batch_size for this number, and "
        "global_batch_size for its product with your accumulation steps and your devices."
    ),
    ("per_device_eval_batch_size",): "Evaluation uses batch_size. Remove it.",
    ("eval_strategy", "evaluation_strategy", "do_eval"): (
        "Write eval_steps: N to evaluate every N steps, or eval_fraction: 0 for no evaluation."
    ),
    (
        "save_strategy",
    ): "Every epoch is saved. Write save_steps or save_minutes to save more often.",
    ("logging_steps", "logging_strategy", "logging_dir"): (
        "Every step is logged to metrics.jsonl in output_dir. Remove it."
    ),
    ("resume_from_checkpoint", "overwrite_output_dir"): (
        "Running the same command again resumes, and a new output_dir starts anew. Remove it."
    ),
    ("load_best_model_at_end",): (
        "The best checkpoint is always kept, and "
        "`cloud-agents export --checkpoint best` turns it into a model. Remove it."
    ),
    ("push_to_hub", "hub_model_id"): "`cloud-agents export` pushes to the Hub. Remove it.",
    ("use_peft", "peft_config"): "Write  lora: true  or  lora: {r: 16, alpha: 32}",
    ("torch_dtype", "dtype"): "Master weights are always fp32. Write precision: bf16 or fp16.",
    ("assistant_only_loss", "completion_only_loss", "train_on_inputs", "train_on_prompt"): (
        "Only the answers count in the loss. Remove it, and use a text column to count everything."
    ),
    ("packing", "group_by_length"): "Rows are batched by their lengths for you. Remove it.",
    ("dataset_config", "dataset_config_name"): "Write  data: owner/name:subset",
    ("data_seed",): "Write seed, which also decides the order of the data.",
    ("deepspeed", "fsdp", "ddp_backend", "local_rank"): (
        "Agents share the work here. Write agents: N for how many to launch."
    ),
    ("bf16", "fp16"): "It must be true or false. Or write  precision: bf16",
    ("load_in_4bit", "load_in_8bit", "quantization_bit", "quant_bits", "quantization_method"): (
        "Write  quantization: nf4  for 4 bits. There is no other."
    ),
    ("adapter", "finetuning_type", "train_type", "tuner_type", "lora_target_linear"): (
        "Write  lora: true  or leave it out to train every weight."
    ),
    (
        "beta",
        "rl_beta",
        "temperature",
    ): "Write dpo.beta, grpo.beta, grpo.temperature or distill.temperature.",
    ("top_k",): "Answers are drawn from all tokens. For a teacher's, write distill.top_k.",
    ("stage", "rl", "rlhf_type"): "Write objective: sft, dpo, grpo or distill.",
    (
        "dataset",
        "datasets",
        "dataset_dir",
    ): "Write  data: FILE  or a list of files or Hub data sets.",
    ("eval_dataset", "val_dataset", "test_datasets"): "Write  eval_data: FILE",
    ("template",): "The tokenizer's own is used. For a base model, write  chat_template: chatml",
    ("model",): "Write model_id.",
    ("adapter_name_or_path", "lora_model_dir", "adapters"): "Name the adapter in model_id.",
    ("target_modules",): "Write lora.target_modules.",
    ("evals_per_epoch", "saves_per_epoch"): "Write eval_steps or save_steps, which count steps.",
    ("max_samples",): "It has no counterpart. max_steps limits the run's length.",
    ("sample_packing", "eval_sample_packing", "neat_packing", "pad_to_sequence_len"): (
        "Rows are packed for you. Remove it."
    ),
    (
        *(
            "flash_attention",
            "flash_attn",
            "attn_impl",
            "attn_implementation",
            "xformers_attention",
        ),
        *("tf32", "strict", "model_type", "tokenizer_type", "dataset_prepared_path", "plot_loss"),
        *("overwrite_cache", "preprocessing_num_workers", "dataset_num_proc", "ddp_timeout"),
        *("save_only_model", "use_liger_kernel", "enable_liger_kernel", "use_unsloth", "plugins"),
        *("gradient_checkpointing_kwargs", "loss_watchdog_threshold", "loss_watchdog_patience"),
        *(
            "neftune_noise_alpha",
            "label_smoothing_factor",
            "use_dora",
            "lora_fan_in_fan_out",
            "debug",
        ),
        *("wandb_watch", "wandb_log_model", "project", "hub_revision", "hub_token"),
        *("activation_checkpointing_kwargs", "auto_find_batch_size", "chat_template_kwargs"),
        *("dataset_kwargs", "dataset_streaming", "dataset_test_split", "disable_dropout"),
        *("enable_jit_checkpoint", "eos_token", "pad_token", "label_names", "packing_strategy"),
        *("eval_accumulation_steps", "eval_delay", "eval_on_start", "eval_packing"),
        *("liger_kernel_config", "lora_target_parameters", "lora_task_type"),
        *("lr_scheduler_kwargs", "optim_args", "optim_target_modules"),
        *("ld_alpha", "loss_weights", "ref_model_sync_steps", "sync_ref_model"),
        *("delta", "epsilon", "entropy_target", "min_p", "scale_rewards", "generation_kwargs"),
        *("log_completions", "num_completions_to_print", "num_generations_eval"),
        *("multi_objective_aggregation", "sapo_temperature_neg", "sapo_temperature_pos"),
        *("ds3_gather_for_generation", "vllm_mode", "vllm_model_impl", "vllm_server_timeout"),
    ): "It has no counterpart here. Remove it.",
    ("max_prompt_length", "vllm_max_model_length"): "max_length limits a prompt too. Remove it.",
    ("activation_checkpointing",): "Write gradient_checkpointing.",
    ("generation_batch_size", "steps_per_generation", "num_iterations"): (
        "Each step writes answers to its own prompts, and learns from them once. Remove it."
    ),
    ("reward_weights",): "Rewards are added as they are. Weigh them in their functions.",
    ("wandb_project", "wandb_entity", "wandb_name"): (
        "Write  report_to: wandb  and run_name, and set WANDB_PROJECT or WANDB_ENTITY."
    ),
    ("do_train", "remove_unused_columns", "dataloader_num_workers", "lora.task_type"): (
        "It is not needed. Remove it."
    ),
}
ADVICE = {name: advice for names, advice in _ADVICE.items() for name in names}


def settings_of_switch(key: str, value: object) -> dict[str, object] | None:
    """Return the settings that such a key means with this value, if it means any for certain."""
    return _SWITCHES.get(key, {}).get(value) if isinstance(value, str | int | None) else None


def asks_for_full(key: str, value: object) -> bool:
    return settings_of_switch(key, value) is _FULL


def translated(key: str, value: object) -> tuple[str, object]:
    """Return our name for a key, and a list for what LLaMA-Factory separates with commas."""
    if key in ("lora_target", "additional_target") and isinstance(value, str) and "," in value:
        value = [name.strip() for name in value.split(",")]
    return SAME_MEANING.get(key, key), value


def our_value(key: str, value: object) -> object:
    """The value as it is written here, where the Trainer has another word for it."""
    if key in _SAME_VALUES and isinstance(word := untyped(value), str | int):
        return _SAME_VALUES[key].get(word, value)
    return value
