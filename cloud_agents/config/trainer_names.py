"""What Hugging Face's Trainer, TRL and PEFT call the settings, and what to write for the rest."""

from cloud_agents.config.fields import untyped

SAME_MEANING = {
    "base_model": "model_id",
    "block_size": "max_length",
    "dataset_name": "data",
    "dataset_text_field": "columns.text",
    "lora.lora_alpha": "lora.alpha",
    "lora.lora_dropout": "lora.dropout",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "lora_r": "lora.r",
    "lora_target_modules": "lora.target_modules",
    "lr_scheduler_type": "lr_scheduler",
    "max_eval_samples": "max_eval_examples",
    "max_seq_length": "max_length",
    "model_name_or_path": "model_id",
    "num_train_epochs": "num_epochs",
    "optim": "optimizer",
    "tokenizer_name": "tokenizer",
    "train_file": "data",
    "validation_file": "eval_data",
}
PRECISION_FLAGS = ("bf16", "fp16")

_SAME_VALUES: dict[str, dict[object, object]] = {
    "optimizer": {"adamw_torch": "adamw", "adamw_torch_fused": "adamw"},
    "lr_scheduler": {"constant_with_warmup": "constant"},
    "max_steps": {-1: None},
}
_ADVICE = {
    ("per_device_train_batch_size", "per_gpu_train_batch_size", "micro_batch_size"): (
        "The global batch never depends on the devices here. It is batch_size x "
        "gradient_accumulation_steps x jobs_per_step: write batch_size for this number, "
        "and jobs_per_step for the number of devices that you had."
    ),
    ("per_device_eval_batch_size",): "Evaluation uses batch_size. Remove it.",
    ("eval_strategy", "evaluation_strategy", "do_eval"): (
        "Write eval_steps: N to evaluate every N steps, or eval_fraction: 0 for no evaluation."
    ),
    (
        "save_strategy",
    ): "Every epoch is saved. Write save_steps or save_minutes to save more often.",
    ("logging_steps", "logging_strategy", "logging_dir", "report_to"): (
        "Every step is logged to metrics.jsonl in output_dir. Remove it."
    ),
    ("resume_from_checkpoint", "overwrite_output_dir"): (
        "Running the same command again resumes, and a new output_dir starts anew. Remove it."
    ),
    ("load_best_model_at_end", "metric_for_best_model", "greater_is_better"): (
        "The checkpoint with the lowest evaluation loss is always kept, and "
        "`cloud-agents export` turns it into a model. Remove it."
    ),
    ("push_to_hub", "hub_model_id"): "`cloud-agents export` pushes to the Hub. Remove it.",
    ("use_peft", "peft_config"): "Write  lora: true  or  lora: {r: 16, alpha: 32}",
    ("torch_dtype", "dtype"): "Master weights are always fp32. Write precision: bf16 or fp16.",
    ("assistant_only_loss", "completion_only_loss", "train_on_inputs"): (
        "Only the answers count in the loss. Remove it, and use a text column to count everything."
    ),
    ("packing", "group_by_length"): "Rows are batched by their lengths for you. Remove it.",
    ("dataset_config", "dataset_config_name"): "Write  data: owner/name:subset",
    ("data_seed",): "Write seed, which also decides the order of the data.",
    ("deepspeed", "fsdp", "ddp_backend", "local_rank"): (
        "Agents share the work here. Write agents: N for how many to launch."
    ),
    ("do_train", "remove_unused_columns", "dataloader_num_workers", "lora.task_type"): (
        "It is not needed. Remove it."
    ),
}
ADVICE = {name: advice for names, advice in _ADVICE.items() for name in names}


def our_value(key: str, value: object) -> object:
    """The value as it is written here, where the Trainer has another word for it."""
    if key in _SAME_VALUES and isinstance(word := untyped(value), str | int):
        return _SAME_VALUES[key].get(word, value)
    return value
