# Teaches a small chat model to turn a reminder in plain words into JSON:
#   cloud-agents train --config train.yaml
# Add --dry-run to see every setting and the plan. Ctrl-C saves, and the same command resumes.

# A model on the Hugging Face Hub, or a folder. Without lora, every weight is trained.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}

# JSON Lines, CSV, Excel, Parquet or plain text. The example's phrases are model-written.
# If your columns are not prompt and completion, name them:
# columns: {prompt: Question, completion: Answer}
data: reminders.jsonl
max_length: 256
max_eval_examples: 8

# The rows of one step. Agents share them by their speeds, however many they are.
global_batch_size: 8
num_epochs: 1

# For more data than this, 2e-4 is the usual rate.
learning_rate: 1e-3
warmup_steps: 2

# To let other machines on your network join, with `cloud-agents invite NAME`:
# open_to_lan: true

# The model, the checkpoints and report.html go here. A new folder starts a new run.
output_dir: runs/default
show_answers: 3
