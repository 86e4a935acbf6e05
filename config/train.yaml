# Teaches a small chat model to turn a reminder in plain words into JSON.
# docs/settings.md has every setting.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}

data: config/data/reminders.jsonl
max_length: 256
max_eval_examples: 8

global_batch_size: 8
num_epochs: 1

learning_rate: 1e-3
warmup_steps: 2

output_dir: runs/default
show_answers: 3
