# Every weight of a model. Each job sends a gradient as large as the model, so steps are made long:
#   cloud-agents train --config config/full.yaml data=my-rows.jsonl
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 1024
gradient_checkpointing: true

global_batch_size: 32
num_epochs: 2

learning_rate: 5e-5
warmup_ratio: 0.05
weight_decay: 0.01

output_dir: runs/full
eval_steps: 50
early_stopping_patience: 3
