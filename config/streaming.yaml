# A 32B model on a card of 12 GB: the layers that do not fit are streamed. It needs
#   scripts/install nf4
#   ./scripts/train --config config/streaming.yaml data=my-rows.jsonl --dry-run
# docs/large-models.md has its memory, disk and speed, which are computed and not measured.
model_id: unsloth/Qwen2.5-32B-Instruct-bnb-4bit  # Saved in NF4: 19 GB, where the original has 65.
lora: {r: 16, alpha: 32}
merge_adapter: false

data: config/data/reminders.jsonl
max_length: 1024
global_batch_size: 16
batch_size: 2  # Each micro-batch reads the streamed layers twice, so short rows want more.
warmup_ratio: 0.05

output_dir: runs/streaming
