# A 7B model on a card of 12 GB: LoRA over a base in NF4. It needs  scripts/install nf4
#   ./scripts/train --config config/qlora.yaml data=my-rows.jsonl
# An agent's memory is computed, not measured, in docs/large-models.md. --dry-run judges your card.
model_id: Qwen/Qwen2.5-7B-Instruct
quantization: nf4
lora: {r: 16, alpha: 32}
gradient_checkpointing: true

data: config/data/reminders.jsonl
max_length: 2048
global_batch_size: 16
batch_size: 1
warmup_ratio: 0.05

output_dir: runs/qlora
