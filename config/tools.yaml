# Teaches a small chat model to call three tools. Its own template cannot show them, and ChatML can.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
chat_template: chatml

data: config/data/tools.jsonl
eval_data: config/data/tools-test.jsonl

# The rows of a micro-batch share the list of tools, which is computed once.
global_batch_size: 12
num_epochs: 2

learning_rate: 1e-3
warmup_steps: 2

output_dir: runs/tools
