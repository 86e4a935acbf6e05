# Sorts a shop's support messages into ten topics. The rows are model-written and model-labelled.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}

data:
  - config/data/support/tickets.csv
  - path: config/data/support/emails.csv
    columns: {prompt: Message, completion: Topic}
eval_data: config/data/support/test.csv
prompt_template: "Give the topic of this message to a shop.\n\n{prompt}"
labels: auto

global_batch_size: 8
num_epochs: 3
learning_rate: 1e-3
warmup_steps: 4

eval_steps: 53  # Once an epoch of these rows. The best of the evaluations is kept.
metric_for_best_model: macro_f1

output_dir: runs/classify
