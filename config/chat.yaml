# A LoRA adapter for a chat model, from conversations or from prompts and answers:
#   cloud-agents train --config config/chat.yaml data=my-rows.jsonl
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32, dropout: 0.05, target_modules: all-linear}
max_length: 1024

global_batch_size: 8
num_epochs: 3

learning_rate: 5e-4
warmup_ratio: 0.05

output_dir: runs/chat
eval_steps: 50
show_answers: 3
