# Two tables with different columns and a folder of documents. docs/classify.md goes through it.
# It needs the documents extra. The rows and the documents are model-written.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}

data:
  - config/data/support/tickets.csv
  - path: config/data/support/emails.csv
    columns: {prompt: Message, completion: Topic}
    weight: 2
  - path: config/data/support/handbook
    weight: 0.5
eval_fraction: 0.15
max_length: 128
prompt_template: "Give the topic of this message to a shop.\n\n{prompt}"
labels: auto

global_batch_size: 8
num_epochs: 2
learning_rate: 1e-3
warmup_steps: 4

eval_steps: 27
metric_for_best_model: macro_f1

output_dir: runs/mixed
